//! The stand-in catches the mistakes that it claims to catch.

use std::ffi::c_void;
use std::path::Path;
use std::{fs, ptr};

use cann_standin::{Buffer, INJECTED_STATUS, Installation, Package, Standin, Stream, chip};
use libloading::Library;

type Handle = *mut c_void;

const F32: i32 = 0;
const ND: i32 = 2;
const INVALID: i32 = 161_002;

/// Calls the function `$name` of `$library`, whose arguments have the given types.
macro_rules! call {
    ($library:expr, $name:expr, $result:ty, $($argument:expr => $type:ty),*) => {{
        // SAFETY: each use spells out the stand-in's prototype, and the stand-in looks up handles before using them.
        unsafe { $library.get::<unsafe extern "C" fn($($type),*) -> $result>($name.as_bytes()).unwrap()($($argument),*) }
    }};
}

fn open(path: &Path) -> Library {
    // SAFETY: the stand-in's initialisers only build tables.
    unsafe { Library::new(path) }.unwrap()
}

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect()
}

/// `aclnnAdaLayerNorm` on x = [[1, 3]], which is also the scale and the shift, and so gives [-1, 7].
struct Norm {
    library: Library,
    x: Buffer,
    out: Buffer,
    workspace: Buffer,
    stream: Stream,
}

struct Prepared {
    tensors: [Handle; 2],
    workspace_size: u64,
    executor: Handle,
}

impl Norm {
    fn new() -> Self {
        Self {
            library: open(&Installation::complete().home().join("lib64/libopapi.so")),
            x: Buffer::from_bytes([1f32, 3.0].map(f32::to_ne_bytes).as_flattened()),
            out: Buffer::poisoned(8),
            workspace: Buffer::poisoned(4096),
            stream: Stream::create(),
        }
    }

    fn tensor(&self, data: Handle) -> Handle {
        let (shape, strides, storage) = ([1, 2], [2, 1], [2]);
        call!(self.library, "aclCreateTensor", Handle, shape.as_ptr() => *const i64, 2 => u64, F32 => i32,
            strides.as_ptr() => *const i64, 0 => i64, ND => i32, storage.as_ptr() => *const i64, 1 => u64, data => Handle)
    }

    fn destroy(&self, tensors: [Handle; 2]) {
        for tensor in tensors {
            call!(self.library, "aclDestroyTensor", i32, tensor => Handle);
        }
    }

    fn prepare(&self, x: Handle) -> Result<Prepared, i32> {
        let tensors @ [x, out] = [self.tensor(x), self.tensor(self.out.as_ptr())];
        let (mut workspace_size, mut executor) = (0, ptr::null_mut());
        let status = call!(self.library, "aclnnAdaLayerNormGetWorkspaceSize", i32, x => Handle, x => Handle,
            x => Handle, ptr::null_mut() => Handle, ptr::null_mut() => Handle, 0.0 => f64, out => Handle,
            &mut workspace_size => &mut u64, &mut executor => &mut Handle);
        if status != 0 {
            self.destroy(tensors);
            return Err(status);
        }
        Ok(Prepared { tensors, workspace_size, executor })
    }

    fn launch(&self, prepared: &Prepared, workspace: &Buffer) -> i32 {
        call!(self.library, "aclnnAdaLayerNorm", i32, workspace.as_ptr() => Handle, prepared.workspace_size => u64,
            prepared.executor => Handle, self.stream.as_ptr() => Handle)
    }

    fn run(&self) -> i32 {
        self.prepare(self.x.as_ptr()).map_or_else(
            |status| status,
            |prepared| {
                let status = self.launch(&prepared, &self.workspace);
                self.destroy(prepared.tensors);
                status
            },
        )
    }
}

#[test]
fn a_launch_is_recorded_and_runs_only_when_its_stream_is_waited_for() {
    let standin = Standin::acquire();
    let norm = Norm::new();
    assert_eq!(norm.run(), 0);
    assert_eq!((norm.out.read(), standin.live().queued_tasks), (vec![0x7f; 8], 1));
    norm.stream.synchronize().unwrap();
    assert_eq!(floats(&norm.out.read()), [-1.0, 7.0]);

    let [launch] = &standin.launches()[..] else { panic!("one launch") };
    let values: Vec<_> = launch.arguments.iter().map(|argument| argument.value.as_str()).collect();
    assert_eq!(values, ["f32[1,2]", "f32[1,2]", "f32[1,2]", "null", "null", "0", "f32[1,2]"]);
    assert_eq!(launch.argument("out").layout, "strides [2,1] offset 0 ND storage [2]");
    assert_eq!(launch.argument("out").address, norm.out.as_ptr() as usize);
    standin.assert_clean();
}

#[test]
fn a_graph_replays_on_changed_inputs() {
    let _standin = Standin::acquire();
    let norm = Norm::new();
    let graph = norm.stream.capture(|| {
        assert_eq!(norm.run(), 0);
        assert!(norm.stream.synchronize().unwrap_err().contains("being captured"));
    });
    norm.x.write([4f32, 2.0].map(f32::to_ne_bytes).as_flattened());
    norm.stream.replay(&graph);
    norm.stream.synchronize().unwrap();
    assert_eq!(floats(&norm.out.read()), [9.0, -1.0]);
}

#[test]
fn leaks_are_counted_and_an_early_or_second_destruction_is_a_violation() {
    let standin = Standin::acquire();
    let norm = Norm::new();
    let prepared = norm.prepare(norm.x.as_ptr()).unwrap();
    assert_eq!((standin.live().descriptors, standin.live().executors), (2, 1));
    norm.destroy(prepared.tensors);
    assert_eq!(norm.launch(&prepared, &norm.workspace), INVALID);
    norm.destroy(prepared.tensors);
    assert_eq!(standin.violations().len(), 3);
    assert_eq!((standin.live().descriptors, standin.live().executors), (0, 0));
}

#[test]
fn a_cached_executor_cannot_be_made_repeatable_but_can_be_destroyed() {
    let standin = Standin::acquire();
    let norm = Norm::new();
    assert_eq!(norm.run(), 0);
    let prepared = norm.prepare(norm.x.as_ptr()).unwrap();
    assert_ne!(call!(norm.library, "aclSetAclOpExecutorRepeatable", i32, prepared.executor => Handle), 0);
    assert_eq!(call!(norm.library, "aclDestroyAclOpExecutor", i32, prepared.executor => Handle), 0);
    norm.destroy(prepared.tensors);
    standin.assert_clean();
}

#[test]
fn host_memory_another_device_and_another_chip_are_refused() {
    let standin = Standin::acquire();
    let norm = Norm::new();
    assert_eq!(norm.prepare([0f32; 2].as_mut_ptr().cast()).err(), Some(INVALID));
    assert_eq!(standin.violations(), ["aclnnAdaLayerNorm: x does not lie in device memory"]);
    standin.set_device(1);
    assert_eq!(norm.run(), 107_003);
    standin.set_chip(chip::A5);
    assert_eq!(norm.run(), 561_003);
}

#[test]
fn a_workspace_freed_before_the_kernel_runs_is_a_fault() {
    let _standin = Standin::acquire();
    let norm = Norm::new();
    let prepared = norm.prepare(norm.x.as_ptr()).unwrap();
    assert_eq!(norm.launch(&prepared, &Buffer::poisoned(4096)), 0);
    norm.destroy(prepared.tensors);
    assert!(norm.stream.synchronize().unwrap_err().contains("freed before"));
}

#[test]
fn each_step_can_be_made_to_fail() {
    let standin = Standin::acquire();
    let norm = Norm::new();
    let statuses = [0, 1, 2, 3, 4].map(|step| {
        standin.fail_step(step);
        norm.run()
    });
    assert_eq!(statuses, [161_001, 161_001, INJECTED_STATUS, INJECTED_STATUS, 0]);
    assert!(standin.failure_pending());
    standin.assert_clean();
}

#[test]
fn without_computing_nothing_is_queued_or_recorded() {
    let standin = Standin::acquire();
    let norm = Norm::new();
    standin.set_computing(false);
    assert_eq!(norm.run(), 0);
    assert_eq!((standin.live().queued_tasks, standin.launches().len()), (0, 0));
    standin.assert_clean();
}

#[test]
fn a_copy_lacks_only_the_operators_named() {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("without_indexer");
    let _ = fs::remove_dir_all(&folder);
    let copy = Installation::without(&folder, &["aclnnLightningIndexer"]).unwrap();
    // SAFETY: the symbol is never called.
    let has = |library: &Library, name: &str| unsafe { library.get::<Handle>(name.as_bytes()) }.is_ok();
    let stock = open(&copy.home().join("lib64/libopapi.so"));
    assert!(!has(&stock, "aclnnLightningIndexer") && !has(&stock, "aclnnLightningIndexerGetWorkspaceSize"));
    assert!(has(&stock, "aclnnLightningIndexerGrad") && !has(&stock, "aclnnLaserAttention"));
    assert!(has(&open(&copy.package(Package::Mindiesd).join("op_api/lib/libcust_opapi.so")), "aclnnLaserAttention"));
}
