//! The `cxx` bridge to the stand-in's controls.

#[cxx::bridge(namespace = "standin::bridge")]
pub(crate) mod ffi {
    /// One argument of a launch, as the stand-in decoded it.
    #[derive(Clone, Debug, PartialEq, Eq)]
    struct Argument {
        /// The name in the vendor's prototype, such as `sparseCount`.
        name: String,
        /// Such as `aclTensor*` or `int64_t`.
        c_type: String,
        /// `null`, `bf16[2,64,128]`, `[128,128]`, `2048`, `0.5`, `true` or `BSND`.
        value: String,
        /// For a tensor: `strides [128,1] offset 0 ND storage [256]`.
        layout: String,
        /// For a tensor: the device address of its first element.
        address: usize,
    }

    /// An operator whose second call succeeded.
    #[derive(Clone, Debug, PartialEq, Eq)]
    struct Launch {
        /// Such as `aclnnLightningIndexer`.
        name: String,
        /// `stock`, `mindie`, `mindspeed`, `mindiesd`, `hstu_forward` or `hstu_backward`.
        package: String,
        /// In the prototype's order.
        arguments: Vec<Argument>,
        /// The stream's handle.
        stream: usize,
        /// The device that was current.
        device: i32,
        /// Bytes of workspace passed.
        workspace_size: u64,
    }

    /// What exists right now.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    struct Live {
        /// Tensors, scalars and arrays that have not been destroyed.
        descriptors: u64,
        /// Executors that have been neither launched nor destroyed.
        executors: u64,
        /// Device allocations.
        allocations: u64,
        /// Tasks that wait on a stream.
        queued_tasks: u64,
    }

    // SAFETY: the functions take handles and device addresses as integers, and look each up before using it.
    unsafe extern "C++" {
        include!("bridge.h");

        fn reset();
        fn set_chip(soc_name: &str);
        fn set_computing(computing: bool);
        fn fail(function: &str, skipped: u64, status: i32);
        fn failure_pending() -> bool;
        fn live() -> Live;
        fn launches() -> Vec<Launch>;
        fn calls() -> Vec<String>;
        fn violations() -> Vec<String>;

        fn set_device(device: i32) -> Result<()>;
        fn allocate(size: usize) -> Result<usize>;
        fn release(address: usize) -> Result<()>;
        fn upload(address: usize, bytes: &[u8]) -> Result<()>;
        fn download(address: usize, bytes: &mut [u8]) -> Result<()>;
        fn create_stream() -> Result<usize>;
        fn destroy_stream(stream: usize) -> Result<()>;
        fn synchronize(stream: usize) -> Result<()>;
        fn begin_capture(stream: usize) -> Result<()>;
        fn end_capture(stream: usize) -> Result<usize>;
        fn replay(graph: usize, stream: usize) -> Result<()>;
        fn destroy_graph(graph: usize) -> Result<()>;
    }
}
