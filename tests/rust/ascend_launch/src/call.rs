//! One call through the C ABI.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::ptr;

use cann_standin::{Buffer, Stream};
use mie_ops::*;

use crate::memory::{BF16, F16, F32, Memory, Place, UNWRITTEN, unbacked};

/// An operator's argument struct, and its C functions.
pub trait Arguments: Copy + 'static {
    const OPERATOR: &str;
    const OUTPUTS: usize;

    unsafe fn init(args: *mut Self) -> mie_status;
    unsafe fn describe(&self, specs: &mut [mie_output_spec]) -> mie_status;
    unsafe fn run(&self, context: &mie_context, outputs: &[mie_tensor]) -> mie_status;
}

/// `adaln_v2` shares its struct with `adaln`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct AdalnV2(pub mie_adaln_v2_args);

macro_rules! operators {
    ($($args:ty, $init:ident, $describe:ident, $run:ident -> $outputs:literal;)+) => {$(
        impl Arguments for $args {
            const OPERATOR: &str = stringify!($run).split_at("mie_".len()).1;
            const OUTPUTS: usize = $outputs;

            unsafe fn init(args: *mut Self) -> mie_status {
                // SAFETY: the caller's.
                unsafe { $init(args.cast(), size_of::<Self>()) }
            }

            unsafe fn describe(&self, specs: &mut [mie_output_spec]) -> mie_status {
                // SAFETY: the caller's.
                unsafe { $describe(ptr::from_ref(self).cast(), specs.as_mut_ptr(), specs.len()) }
            }

            unsafe fn run(&self, context: &mie_context, outputs: &[mie_tensor]) -> mie_status {
                // SAFETY: the caller's.
                unsafe { $run(context, ptr::from_ref(self).cast(), outputs.as_ptr(), outputs.len()) }
            }
        }
    )+};
}

operators! {
    mie_npu_lightning_indexer_args, mie_npu_lightning_indexer_init, mie_npu_lightning_indexer_outputs,
        mie_npu_lightning_indexer -> 1;
    mie_lightning_indexer_args, mie_lightning_indexer_init, mie_lightning_indexer_outputs, mie_lightning_indexer -> 2;
    mie_lightning_indexer_grad_args, mie_lightning_indexer_grad_init, mie_lightning_indexer_grad_outputs,
        mie_lightning_indexer_grad -> 3;
    mie_sliding_window_attention_args, mie_sliding_window_attention_init, mie_sliding_window_attention_outputs,
        mie_sliding_window_attention -> 1;
    mie_sparse_window_attention_args, mie_sparse_window_attention_init, mie_sparse_window_attention_outputs,
        mie_sparse_window_attention -> 1;
    mie_npu_sparse_flash_attention_args, mie_npu_sparse_flash_attention_init, mie_npu_sparse_flash_attention_outputs,
        mie_npu_sparse_flash_attention -> 3;
    mie_la_args, mie_la_init, mie_la_outputs, mie_la -> 2;
    mie_la_preprocess_args, mie_la_preprocess_init, mie_la_preprocess_outputs, mie_la_preprocess -> 3;
    mie_rainfusionattention_args, mie_rainfusionattention_init, mie_rainfusionattention_outputs,
        mie_rainfusionattention -> 2;
    mie_sparse_block_estimate_args, mie_sparse_block_estimate_init, mie_sparse_block_estimate_outputs,
        mie_sparse_block_estimate -> 2;
    mie_ada_block_sparse_attention_args, mie_ada_block_sparse_attention_init, mie_ada_block_sparse_attention_outputs,
        mie_ada_block_sparse_attention -> 1;
    mie_block_sparse_attention_args, mie_block_sparse_attention_init, mie_block_sparse_attention_outputs,
        mie_block_sparse_attention -> 2;
    mie_adaln_args, mie_adaln_init, mie_adaln_outputs, mie_adaln -> 1;
    AdalnV2, mie_adaln_v2_init, mie_adaln_v2_outputs, mie_adaln_v2 -> 3;
    mie_layernorm_args, mie_layernorm_init, mie_layernorm_outputs, mie_layernorm -> 3;
    mie_hstu_attention_args, mie_hstu_attention_init, mie_hstu_attention_outputs, mie_hstu_attention -> 1;
    mie_hstu_attention_backward_args, mie_hstu_attention_backward_init, mie_hstu_attention_backward_outputs,
        mie_hstu_attention_backward -> 4;
    mie_sparse_flash_mla_args, mie_sparse_flash_mla_init, mie_sparse_flash_mla_outputs,
        mie_sparse_flash_mla -> 2;
    mie_norm_rope_cache_args, mie_norm_rope_cache_init, mie_norm_rope_cache_outputs,
        mie_norm_rope_cache -> 0;
    mie_npu_rms_norm_args, mie_npu_rms_norm_init, mie_npu_rms_norm_outputs, mie_npu_rms_norm -> 2;
    mie_npu_rotary_mul_args, mie_npu_rotary_mul_init, mie_npu_rotary_mul_outputs, mie_npu_rotary_mul -> 1;
    mie_compressor_args, mie_compressor_init, mie_compressor_outputs, mie_compressor -> 1;
    mie_npu_sparse_flash_attention_grad_args, mie_npu_sparse_flash_attention_grad_init,
        mie_npu_sparse_flash_attention_grad_outputs, mie_npu_sparse_flash_attention_grad -> 5;
    mie_npu_block_sparse_attention_backward_args, mie_npu_block_sparse_attention_backward_init,
        mie_npu_block_sparse_attention_backward_outputs, mie_npu_block_sparse_attention_backward -> 3;
    mie_npu_sparse_lightning_indexer_grad_kl_loss_args, mie_npu_sparse_lightning_indexer_grad_kl_loss_init,
        mie_npu_sparse_lightning_indexer_grad_kl_loss_outputs, mie_npu_sparse_lightning_indexer_grad_kl_loss -> 4;
    mie_npu_dense_lightning_indexer_grad_kl_loss_args, mie_npu_dense_lightning_indexer_grad_kl_loss_init,
        mie_npu_dense_lightning_indexer_grad_kl_loss_outputs, mie_npu_dense_lightning_indexer_grad_kl_loss -> 4;
}

pub(crate) fn defaults<A: Arguments>() -> A {
    let mut args = MaybeUninit::uninit();
    // SAFETY: `init` writes the whole struct.
    unsafe {
        assert_eq!(A::init(args.as_mut_ptr()), MIE_OK);
        args.assume_init()
    }
}

pub fn last_error() -> String {
    // SAFETY: the string lasts until this thread's next failure.
    unsafe { CStr::from_ptr(mie_last_error()) }.to_string_lossy().into()
}

/// A status other than `MIE_OK`, and its message.
pub type Failure = (mie_status, String);

type Run = Box<dyn Fn(&mie_context, &[mie_tensor]) -> mie_status>;

/// The recipe for a call.
pub struct Case {
    pub operator: &'static str,
    /// The entry point that it should reach, without `aclnn`; or, for a refusal, words of the message.
    pub expected: &'static str,
    /// The output that Ascend fills with zeros, because the vendor never writes it.
    zero_filled: Option<usize>,
    build: Box<dyn Fn(Place) -> Call>,
}

pub fn case<A: Arguments>(expected: &'static str, arguments: impl Fn(&mut Memory) -> A + 'static) -> Case {
    let build = move |place| {
        let mut memory = Memory::new(place);
        let (args, mut specs) = (arguments(&mut memory), vec![mie_output_spec::default(); A::OUTPUTS]);
        // SAFETY: `memory` holds all that the arguments point to.
        assert_eq!(unsafe { args.describe(&mut specs) }, MIE_OK, "{}", last_error());
        let (outputs, numbers) = specs.iter().map(|spec| memory.output(spec)).unzip();
        // SAFETY: as above, since the call keeps `memory`.
        let run = Box::new(move |context: &_, outputs: &_| unsafe { args.run(context, outputs) });
        Call { memory, outputs, numbers, run }
    };
    Case { operator: A::OPERATOR, expected, zero_filled: None, build: Box::new(build) }
}

impl Case {
    pub fn zero_filling(self, output: usize) -> Self {
        Self { zero_filled: Some(output), ..self }
    }

    pub fn at(&self, place: Place) -> Call {
        (self.build)(place)
    }

    /// Integers are equal. Floats are within a unit in the last place at the output's scale, or f32 summing error.
    pub fn assert_equals_cpu(&self, call: &Call) {
        let reference = self.at(Place::Cpu);
        reference.run_on_cpu().unwrap();
        let outputs = call.numbers.iter().zip(&call.outputs).map(|(&number, output)| (number, output.dtype));
        for (at, (number, dtype)) in outputs.chain(call.memory.written.iter().copied()).enumerate() {
            let [actual, mut expected] = [call, &reference].map(|call| call.memory.values(number, dtype));
            if self.zero_filled == Some(at) {
                expected.fill(0.0);
            }
            let scale =
                expected.iter().filter(|value| value.is_finite()).fold(0.0, |most, value| value.abs().max(most));
            let tolerance = match dtype {
                BF16 => scale / 128.0,
                F16 => scale / 1024.0,
                F32 => scale * 4e-6,
                _ => 0.0,
            };
            for (index, (got, wanted)) in actual.into_iter().zip(expected).enumerate() {
                let agrees = got == wanted || (got - wanted).abs() <= tolerance || (got.is_nan() && wanted.is_nan());
                assert!(agrees, "{}: output {at} has {got} at {index}, but the CPU has {wanted}", self.operator);
            }
        }
    }
}

/// Device memory for the allocation callback, made beforehand so that lending it calls nothing in CANN.
pub struct Workspace {
    blocks: Vec<Buffer>,
    /// Requests in the latest call.
    pub requests: Cell<usize>,
    /// The request to refuse, counted from 0.
    pub refused: Cell<Option<usize>>,
}

impl Workspace {
    const BLOCK: usize = 4 << 20;

    /// For [`Place::Unbacked`].
    pub fn unbacked() -> Self {
        Self { blocks: Vec::new(), requests: Cell::new(0), refused: Cell::new(None) }
    }

    /// Gives the end of a block, so that the stand-in catches an overrun.
    unsafe extern "C" fn allocate(workspace: *mut c_void, bytes: usize) -> *mut c_void {
        // SAFETY: `Call::launch` lends the workspace for as long as the library may call this.
        let workspace = unsafe { &*workspace.cast::<Self>() };
        let request = workspace.requests.replace(workspace.requests.get() + 1);
        if workspace.refused.get() == Some(request) {
            return ptr::null_mut();
        }
        if workspace.blocks.is_empty() {
            return unbacked(0);
        }
        workspace.blocks[request].as_ptr().wrapping_byte_add(Self::BLOCK - bytes)
    }
}

impl Default for Workspace {
    fn default() -> Self {
        // Scratch for each of a plan's four guesses, and the vendor's workspace.
        Self { blocks: [Self::BLOCK; 5].map(Buffer::poisoned).into(), ..Self::unbacked() }
    }
}

/// A case laid out in memory.
pub struct Call {
    memory: Memory,
    outputs: Vec<mie_tensor>,
    numbers: Vec<usize>,
    run: Run,
}

impl Call {
    pub fn run_on_cpu(&self) -> Result<(), Failure> {
        self.run_in(|context| context.threads = 1)
    }

    pub fn launch(&self, stream: &Stream, workspace: Option<&Workspace>) -> Result<(), Failure> {
        self.launch_with(stream, workspace, |_| {})
    }

    /// `change` has the last word on the context.
    pub fn launch_with(
        &self,
        stream: &Stream,
        workspace: Option<&Workspace>,
        change: impl FnOnce(&mut mie_context),
    ) -> Result<(), Failure> {
        workspace.inspect(|workspace| workspace.requests.set(0));
        self.run_in(|context| {
            context.stream = stream.as_ptr();
            context.allocate = workspace.and(Some(Workspace::allocate));
            context.allocate_data = workspace.map_or(ptr::null(), ptr::from_ref).cast_mut().cast();
            change(context);
        })
    }

    fn run_in(&self, set: impl FnOnce(&mut mie_context)) -> Result<(), Failure> {
        let mut context = MaybeUninit::uninit();
        // SAFETY: `mie_context_init` writes the whole struct.
        let mut context = unsafe {
            assert_eq!(mie_context_init(context.as_mut_ptr(), size_of::<mie_context>()), MIE_OK);
            context.assume_init()
        };
        set(&mut context);
        match (self.run)(&context, &self.outputs) {
            MIE_OK => Ok(()),
            status => Err((status, last_error())),
        }
    }

    pub fn outputs_are_untouched(&self) -> bool {
        self.numbers.iter().all(|&number| self.memory.bytes(number).iter().all(|&byte| byte == UNWRITTEN))
    }
}
