//! Seeded tensors, which hold the same values wherever they are placed.

use std::any::Any;
use std::ffi::c_void;

use cann_standin::Buffer;
use mie_conformance::DType;
use mie_ops::*;

const fn dtype(code: u8, bits: u8) -> mie_dtype {
    mie_dtype { code, bits, lanes: 1 }
}

pub const BF16: mie_dtype = dtype(MIE_BFLOAT, 16);
pub const F16: mie_dtype = dtype(MIE_FLOAT, 16);
pub const F32: mie_dtype = dtype(MIE_FLOAT, 32);
pub const F8: mie_dtype = dtype(MIE_FLOAT8_E4M3FN, 8);
pub const I8: mie_dtype = dtype(MIE_INT, 8);
pub const U8: mie_dtype = dtype(MIE_UINT, 8);
pub const I32: mie_dtype = dtype(MIE_INT, 32);
pub const I64: mie_dtype = dtype(MIE_INT, 64);
pub const BOOL: mie_dtype = dtype(MIE_BOOL, 8);

pub(crate) const UNWRITTEN: u8 = 0x5a;

fn codec(dtype: mie_dtype) -> DType {
    DType::from_c(dtype).expect("the dtype is known")
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Cpu,
    Device,
    /// On the device, with a gap after each element and with int32 and int64 exchanged.
    DeviceUntidy,
    /// At device addresses with no memory behind them, for calls of any size that nothing computes.
    Unbacked {
        is_untidy: bool,
    },
}

/// Addresses far enough apart for any tensor.
pub(crate) fn unbacked(number: usize) -> *mut c_void {
    std::ptr::without_provenance_mut((number + 1) << 56)
}

enum Storage {
    Host(Vec<u8>),
    Device(Buffer),
}

/// Owns what an argument struct points to.
pub struct Memory {
    place: Place,
    rng: fastrand::Rng,
    storage: Vec<Storage>,
    /// The number and dtype of each tensor that the call writes.
    pub(crate) written: Vec<(usize, mie_dtype)>,
    kept: Vec<Box<dyn Any>>,
}

impl Memory {
    pub(crate) fn new(place: Place) -> Self {
        Self { place, rng: fastrand::Rng::with_seed(7), storage: Vec::new(), written: Vec::new(), kept: Vec::new() }
    }

    /// A copy that lasts as long as the call.
    pub fn keep<T: Clone + 'static>(&mut self, items: &[T]) -> *const T {
        let items = items.to_vec();
        let first = items.as_ptr();
        self.kept.push(Box::new(items));
        first
    }

    /// `value` is given each row-major index.
    pub fn tensor(
        &mut self,
        dtype: mie_dtype,
        shape: &[i64],
        mut value: impl FnMut(usize) -> f32,
    ) -> *const mie_tensor {
        let is_untidy = matches!(self.place, Place::DeviceUntidy | Place::Unbacked { is_untidy: true });
        let (dtype, step) = match (is_untidy, dtype) {
            (true, I32) => (I64, 2),
            (true, I64) => (I32, 2),
            (true, _) => (dtype, 2),
            _ => (dtype, 1),
        };
        let (codec, size) = (codec(dtype), usize::from(dtype.bits / 8));
        let mut bytes = vec![0xff; self.elements(shape) * size * step];
        for (at, element) in bytes.chunks_mut(size * step).enumerate() {
            element[..size].copy_from_slice(&codec.encode(value(at).into()).to_le_bytes()[..size]);
        }
        let strides: Vec<i64> =
            (1..=shape.len()).map(|next| shape[next..].iter().product::<i64>() * step as i64).collect();
        let tensor = mie_tensor { strides: self.keep(&strides), ..self.store(dtype, shape, bytes) };
        self.keep(&[tensor])
    }

    /// Uniform in -1..1.
    pub fn random(&mut self, dtype: mie_dtype, shape: &[i64]) -> *const mie_tensor {
        let mut rng = self.rng.fork();
        self.tensor(dtype, shape, |_| rng.f32() * 2.0 - 1.0)
    }

    /// Whole numbers. Sums of products of small ones are exact, so that every backend selects the same keys.
    pub fn integers(&mut self, dtype: mie_dtype, shape: &[i64], low: i32, high: i32) -> *const mie_tensor {
        let mut rng = self.rng.fork();
        self.tensor(dtype, shape, |_| rng.i32(low..=high) as f32)
    }

    /// `values` are repeated if they run out.
    pub fn table(&mut self, dtype: mie_dtype, shape: &[i64], values: &[i32]) -> *const mie_tensor {
        self.tensor(dtype, shape, |at| values[at % values.len()] as f32)
    }

    pub fn ints(&mut self, values: &[i32]) -> *const mie_tensor {
        self.table(I32, &[values.len() as i64], values)
    }

    /// A block table that uses each page once, the last first.
    pub fn pages(&mut self, batch: i64, each: i64) -> *const mie_tensor {
        self.tensor(I32, &[batch, each], |at| (batch * each - 1 - at as i64) as f32)
    }

    /// A cache that is never copied, and so is tidy in any place.
    pub fn cache(&mut self, dtype: mie_dtype, shape: &[i64], bytes: Vec<u8>) -> *mut mie_tensor {
        assert!(self.elements(shape) == 0 || bytes.len() == self.elements(shape) * usize::from(dtype.bits / 8));
        let tensor = self.store(dtype, shape, bytes);
        self.keep(&[tensor]).cast_mut()
    }

    /// The bytes of `count` random values up to `most`.
    pub fn encoded(&mut self, dtype: mie_dtype, count: i64, most: f32) -> Vec<u8> {
        codec(dtype).to_bytes((0..count as usize).map(|_| (most * (self.rng.f32() * 2.0 - 1.0)).into()))
    }

    /// A cache that the call writes, which is then compared like an output.
    pub fn target(&mut self, dtype: mie_dtype, shape: &[i64]) -> *mut mie_tensor {
        let bytes = self.encoded(dtype, shape.iter().product(), 1.0);
        self.written.push((self.storage.len(), dtype));
        self.cache(dtype, shape, bytes)
    }

    /// An output whose bytes are all `UNWRITTEN`, and the number by which to read it.
    pub(crate) fn output(&mut self, spec: &mie_output_spec) -> (mie_tensor, usize) {
        let shape = &spec.shape[..spec.ndim as usize];
        let bytes = vec![UNWRITTEN; self.elements(shape) * usize::from(spec.dtype.bits / 8)];
        (self.store(spec.dtype, shape, bytes), self.storage.len() - 1)
    }

    pub(crate) fn bytes(&self, number: usize) -> Vec<u8> {
        match &self.storage[number] {
            Storage::Host(bytes) => bytes.clone(),
            Storage::Device(buffer) => buffer.read(),
        }
    }

    pub(crate) fn values(&self, number: usize, dtype: mie_dtype) -> Vec<f64> {
        codec(dtype).to_values(&self.bytes(number))
    }

    /// How many are stored.
    fn elements(&self, shape: &[i64]) -> usize {
        if matches!(self.place, Place::Unbacked { .. }) { 0 } else { shape.iter().product::<i64>() as usize }
    }

    fn store(&mut self, dtype: mie_dtype, shape: &[i64], mut bytes: Vec<u8>) -> mie_tensor {
        let (device_type, data, storage) = match self.place {
            Place::Cpu => (MIE_DEVICE_CPU, bytes.as_mut_ptr().cast::<c_void>(), Storage::Host(bytes)),
            Place::Unbacked { .. } => (MIE_DEVICE_ASCEND, unbacked(self.storage.len() + 1), Storage::Host(bytes)),
            Place::Device | Place::DeviceUntidy => {
                let buffer = Buffer::from_bytes(&bytes);
                (MIE_DEVICE_ASCEND, buffer.as_ptr(), Storage::Device(buffer))
            }
        };
        self.storage.push(storage);
        let (device, ndim) = (mie_device { device_type, device_id: 0 }, shape.len() as i32);
        mie_tensor { data, device, ndim, dtype, shape: self.keep(shape), strides: std::ptr::null(), byte_offset: 0 }
    }
}
