//! A case as a C caller holds it: every struct, list and buffer in memory of its own, against a guard page.

use std::borrow::Cow;
use std::ffi::{CStr, c_void};
use std::ptr;
use std::rc::Rc;

use fastrand::Rng;
use mie_ops::declaration::{Declaration, Field, Kind};
use mie_ops::*;

use crate::array::Geometry;
use crate::case::Value;
use crate::memory::{Guard, Guarded};
use crate::{Array, Case, DType, Operator};

/// One worker's share of a call.
pub type Task<'a> = &'a (dyn Fn(usize) + Sync);
type ParallelFor<'a> = &'a dyn Fn(usize, Task);

#[derive(Clone, Copy)]
pub enum Threads<'a> {
    /// A null context.
    Default,
    /// So many of the library's own.
    Own(i64),
    /// So many, through a parallel-for callback.
    Lent(i64, ParallelFor<'a>),
}

impl Threads<'_> {
    /// A parallel-for that starts a thread for each task.
    pub fn spawn(count: usize, task: Task) {
        std::thread::scope(|scope| (0..count).for_each(|index| drop(scope.spawn(move || task(index)))));
    }

    /// A parallel-for that runs the tasks one after another, the last first.
    pub fn backwards(count: usize, task: Task) {
        (0..count).rev().for_each(task);
    }
}

unsafe extern "C" fn call_parallel_for(lent: *mut c_void, count: usize, task: mie_task, state: *mut c_void) {
    let state = state.expose_provenance();
    // SAFETY: `lent` is the reference that `Call::run` holds, and the library lets any thread run its tasks.
    unsafe { (*lent.cast::<ParallelFor>())(count, &|index| task(ptr::with_exposed_provenance_mut(state), index)) }
}

pub fn last_error() -> String {
    // SAFETY: the library gives a string that lasts until this thread's next failure.
    unsafe { CStr::from_ptr(mie_last_error()) }.to_string_lossy().into()
}

pub(crate) fn shape_of(spec: &mie_output_spec) -> Vec<usize> {
    spec.shape[..spec.ndim as usize].iter().map(|&size| size.try_into().expect("a size is negative")).collect()
}

struct Input {
    array: Array,
    buffer: Guarded,
    original: Vec<u8>,
}

/// The pointers are open to the crate so that the fuzzer can damage what they point to.
pub struct Call {
    pub(crate) operator: &'static Operator,
    pub(crate) args: *mut c_void,
    /// Where each field that the caller's structs have room for lies.
    pub(crate) fields: Vec<(&'static Field, *mut usize)>,
    pub(crate) specs: Vec<mie_output_spec>,
    pub(crate) outputs: *mut mie_tensor,
    pub(crate) count: usize,
    precision: i64,
    rng: Rng,
    inputs: Vec<Input>,
    /// The written arguments, each with its number among `inputs`.
    targets: Vec<(usize, Geometry)>,
    results: Vec<Guarded>,
    descriptions: Vec<Guarded>,
}

impl Call {
    /// A call that is ready to run. Panics if its shapes are refused.
    pub fn new(case: &Case) -> Self {
        let mut call = Self::without_outputs(case, 0);
        call.provide_outputs(call.describe().unwrap_or_else(|_| panic!("refused: {}", last_error())));
        call
    }

    /// `seed` chooses among the ways of describing the same tensors.
    pub fn without_outputs(case: &Case, seed: u64) -> Self {
        let mut call = Self {
            operator: case.operator,
            args: ptr::null_mut(),
            fields: Vec::new(),
            specs: Vec::new(),
            outputs: ptr::null_mut(),
            count: case.operator.outputs,
            precision: case.precision,
            rng: Rng::with_seed(seed),
            inputs: Vec::new(),
            targets: Vec::new(),
            results: Vec::new(),
            descriptions: Vec::with_capacity(64),
        };
        call.args = call.place_arguments(case, case.operator, case.struct_size).cast();
        call
    }

    /// A copy that ends at a guard page and lasts as long as the call.
    pub(crate) fn keep<T: Copy>(&mut self, items: &[T]) -> *mut T {
        self.descriptions.push(Guarded::copy_of(items, Guard::After));
        self.descriptions[self.descriptions.len() - 1].start()
    }

    fn place_arguments(&mut self, case: &Case, operator: &Declaration, struct_size: usize) -> *mut usize {
        let mut words = vec![0; operator.struct_size / 8];
        words[0] = struct_size;
        let fields = operator.fields.iter().filter(|field| field.end() <= struct_size);
        for field in fields.clone() {
            words[field.offset / 8] = match (case.get(field.name), operator.forward()) {
                (Some(&Value::Int(value)), _) => value as usize,
                (Some(Value::Float(value)), _) => value.to_bits() as usize,
                (Some(Value::Tensor(Some(array))), _) => self.place_input(array, field.kind).expose_provenance(),
                (Some(Value::Text(text)), _) => self.keep(&[text.as_bytes(), &[0]].concat()).expose_provenance(),
                (Some(Value::List(list)), _) if !list.is_empty() => {
                    words[field.offset / 8 + 1] = list.len();
                    self.keep(list).expose_provenance()
                }
                (None, Some(forward)) => self.place_arguments(case, forward, forward.struct_size).expose_provenance(),
                _ => 0,
            };
        }
        let start = self.keep(&words[..struct_size / 8]);
        self.fields.extend(fields.map(|field| (field, start.wrapping_byte_add(field.offset))));
        start
    }

    fn guard(&mut self) -> Guard {
        if self.rng.u8(..4) == 0 { Guard::Before } else { Guard::After }
    }

    fn place_input(&mut self, array: &Array, kind: Kind) -> *mut mie_tensor {
        let shared = self.inputs.iter().position(|input| Rc::ptr_eq(&input.array.storage, &array.storage));
        let at = shared.unwrap_or_else(|| {
            let original = array.dtype.to_bytes(array.storage.iter().map(|element| element.value.get()));
            let buffer = Guarded::copy_of(&original, self.guard());
            self.inputs.push(Input { array: array.clone(), buffer, original });
            self.inputs.len() - 1
        });
        if kind == Kind::Written {
            self.targets.push((at, array.geometry.clone()));
        }
        let tensor = self.describe_tensor(self.inputs[at].buffer.start(), array.dtype, &array.geometry);
        self.keep(&[tensor])
    }

    fn describe_tensor(&mut self, storage: *mut c_void, dtype: DType, geometry: &Geometry) -> mie_tensor {
        let byte_offset = [0, 0, geometry.first * dtype.size(), 3][self.rng.usize(..4)];
        let data = storage.wrapping_byte_add(geometry.first * dtype.size()).wrapping_byte_sub(byte_offset);
        let mut strides = geometry.strides.clone();
        let implied = self.rng.bool() && strides == Geometry::contiguous(&geometry.shape).strides;
        // The stride of an axis of one element is never used, so it may be anything.
        for (stride, _) in strides.iter_mut().zip(&geometry.shape).filter(|(_, size)| **size == 1) {
            *stride = [*stride, *stride, isize::MIN, isize::MAX][self.rng.usize(..4)];
        }
        mie_tensor {
            data: if geometry.is_empty() && self.rng.bool() { ptr::null_mut() } else { data },
            device: mie_device { device_type: MIE_DEVICE_CPU, device_id: 0 },
            ndim: geometry.shape.len() as i32,
            dtype: dtype.to_c(),
            shape: self.keep(&geometry.shape).cast(),
            strides: if implied { ptr::null() } else { self.keep(&strides).cast() },
            byte_offset: byte_offset as u64,
        }
    }

    /// The outputs that the library asks for.
    pub fn describe(&self) -> Result<Vec<mie_output_spec>, mie_status> {
        let specs = Guarded::unwritten(self.count.min(8) * size_of::<mie_output_spec>(), Guard::After);
        // SAFETY: the arguments cover what they declare, and no operator has more outputs than there is room for.
        let status = unsafe { (self.operator.describe)(self.args, specs.start(), self.count) };
        if status != MIE_OK {
            assert!(specs.is_unwritten(), "a refused query wrote its result");
            return Err(status);
        }
        assert_eq!(self.count, self.operator.outputs);
        // SAFETY: the buffer holds that many, and any bits are valid.
        Ok(unsafe { std::slice::from_raw_parts(specs.start(), self.count) }.to_vec())
    }

    pub fn provide_outputs(&mut self, specs: Vec<mie_output_spec>) {
        self.results.clear();
        let provide = |spec: &mie_output_spec| {
            let dtype = DType::from_c(spec.dtype).expect("an output has an unknown dtype");
            let geometry = Geometry::contiguous(&shape_of(spec));
            let buffer = Guarded::unwritten(geometry.extent() * dtype.size(), self.guard());
            let tensor = self.describe_tensor(buffer.start(), dtype, &geometry);
            self.results.push(buffer);
            tensor
        };
        let outputs: Vec<_> = specs.iter().map(provide).collect();
        (self.outputs, self.specs) = (self.keep(&outputs), specs);
    }

    /// The description of an input that is present.
    pub fn input(&self, name: &str) -> *mut mie_tensor {
        let (_, field) = self.fields.iter().find(|(field, _)| field.name == name).expect("there is no such field");
        // SAFETY: the field lies in a struct that this call keeps.
        unsafe { field.cast::<*mut mie_tensor>().read() }
    }

    pub fn output(&self, index: usize) -> *mut mie_tensor {
        assert!(index < self.specs.len());
        self.outputs.wrapping_add(index)
    }

    /// Allocates nothing, so that a test can count or fail the library's allocations.
    pub fn run(&self, threads: Threads) -> mie_status {
        let mut context = mie_context {
            struct_size: size_of::<mie_context>(),
            threads: 0,
            parallel_for: None,
            parallel_for_data: ptr::null_mut(),
            stream: ptr::null_mut(),
            allocate: None,
            allocate_data: ptr::null_mut(),
            deterministic: 0,
            deferred: ptr::null_mut(),
            precision: self.precision,
        };
        match &threads {
            Threads::Default => return self.run_in(ptr::null()),
            Threads::Own(count) => context.threads = *count,
            Threads::Lent(count, lent) => {
                context.threads = *count;
                context.parallel_for = Some(call_parallel_for);
                context.parallel_for_data = ptr::from_ref(lent).cast_mut().cast();
            }
        }
        self.run_in(&context)
    }

    pub(crate) fn run_in(&self, context: *const mie_context) -> mie_status {
        // SAFETY: every buffer covers what its description declares, unless that is past a limit.
        unsafe { (self.operator.run)(context, self.args, self.outputs, self.count) }
    }

    pub fn clear_outputs(&self) {
        self.results.iter().for_each(Guarded::reset);
        self.targets.iter().for_each(|&(at, _)| self.inputs[at].buffer.restore(&self.inputs[at].original));
    }

    /// Runs a call that must succeed, on outputs that hold nothing yet, and gives their bytes.
    pub fn results(&self, threads: Threads) -> Vec<Vec<u8>> {
        self.clear_outputs();
        assert_eq!(self.run(threads), MIE_OK, "{}", last_error());
        self.written()
    }

    /// The bytes of each output and then of each written argument, once all other memory is found unchanged.
    pub fn written(&self) -> Vec<Vec<u8>> {
        let mut written: Vec<_> = self.results.iter().map(|buffer| buffer.bytes().to_vec()).collect();
        for (at, Input { array, buffer, original }) in self.inputs.iter().enumerate() {
            let (size, mut allowed) = (array.dtype.size(), Cow::from(original));
            for (_, geometry) in self.targets.iter().filter(|&&(target, _)| target == at) {
                let (now, bytes) =
                    (buffer.bytes(), geometry.positions().into_iter().flat_map(|at| at * size..(at + 1) * size));
                written.push(bytes.inspect(|&byte| allowed.to_mut()[byte] = now[byte]).map(|byte| now[byte]).collect());
            }
            assert!(buffer.bytes() == &*allowed, "an input was changed");
        }
        written
    }

    /// Checks what every refusal promises: a message that names the operator, and no memory touched.
    pub fn assert_refused_cleanly(&self) {
        let message = last_error();
        assert!(message.strip_prefix(self.operator.name).is_some_and(|rest| rest.len() > 2), "message: {message}");
        assert!(self.results.iter().all(Guarded::is_unwritten), "an output was written before: {message}");
        assert!(
            self.inputs.iter().all(|input| input.buffer.bytes() == input.original),
            "an input was changed before: {message}"
        );
    }
}
