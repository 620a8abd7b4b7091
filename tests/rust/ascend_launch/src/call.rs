//! One call through the C ABI.

use std::cell::Cell;
use std::ffi::{CStr, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr;

use cann_standin::{Buffer, Stream};
use mie_ops::declaration::{Declaration, Declared};
use mie_ops::*;

use crate::memory::{BF16, F16, F32, Memory, Place, UNWRITTEN, unbacked};

/// `adaln_v2` shares its struct with `adaln`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct AdalnV2(pub mie_adaln_args);

// SAFETY: it is laid out as the struct that it wraps.
unsafe impl Declared for AdalnV2 {
    const OPERATOR: &str = "adaln_v2";
}

pub(crate) fn defaults<A: Declared>() -> A {
    let mut args = MaybeUninit::<A>::uninit();
    // SAFETY: `init` writes the whole struct.
    unsafe {
        assert_eq!((Declaration::named(A::OPERATOR).init)(args.as_mut_ptr().cast(), size_of::<A>()), MIE_OK);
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
    /// The elements of outputs that Ascend fills with NaN, because the vendor cannot give them.
    nan: Vec<(usize, Range<usize>)>,
    build: Box<dyn Fn(Place) -> Call>,
}

pub fn case<A: Declared>(expected: &'static str, arguments: impl Fn(&mut Memory) -> A + 'static) -> Case {
    let &Declaration { outputs: count, describe, run, .. } = Declaration::named(A::OPERATOR);
    let build = move |place| {
        let mut memory = Memory::new(place);
        let (args, mut specs) = (arguments(&mut memory), vec![mie_output_spec::default(); count]);
        // SAFETY: `memory` holds all that the arguments point to.
        let status = unsafe { describe((&raw const args).cast(), specs.as_mut_ptr(), count) };
        assert_eq!(status, MIE_OK, "{}", last_error());
        let (outputs, numbers) = specs.iter().map(|spec| memory.output(spec)).unzip();
        // SAFETY: as above, since the call keeps `memory`.
        let run = Box::new(move |context: &_, outputs: &[_]| unsafe {
            run(context, (&raw const args).cast(), outputs.as_ptr(), outputs.len())
        });
        Call { memory, outputs, numbers, run }
    };
    Case { operator: A::OPERATOR, expected, nan: Vec::new(), build: Box::new(build) }
}

impl Case {
    pub fn all_nan(mut self, outputs: &[usize]) -> Self {
        self.nan.extend(outputs.iter().map(|&output| (output, 0..usize::MAX)));
        self
    }

    /// `width` is the output's number of elements for each token.
    pub fn nan_for(mut self, tokens: &[usize], output: usize, width: usize) -> Self {
        self.nan.extend(tokens.iter().map(|token| (output, token * width..(token + 1) * width)));
        self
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
            for (_, elements) in self.nan.iter().filter(|(output, _)| *output == at) {
                expected.iter_mut().take(elements.end).skip(elements.start).for_each(|value| *value = f64::NAN);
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
