//! Device memory, streams and graphs, as a test that plays the host program needs them.

use std::ffi::c_void;

use crate::bridge::ffi;

/// Memory on the current device. Reading its address from the host crashes.
#[derive(Debug)]
pub struct Buffer {
    address: usize,
    size: usize,
}

impl Buffer {
    /// `size` bytes of poison.
    pub fn poisoned(size: usize) -> Self {
        Self { address: ffi::allocate(size.max(1)).expect("device memory is available"), size }
    }

    /// A copy of `bytes`.
    pub fn from_bytes(bytes: &[u8]) -> Self {
        let buffer = Self::poisoned(bytes.len());
        buffer.write(bytes);
        buffer
    }

    /// The device address.
    pub fn as_ptr(&self) -> *mut c_void {
        self.address as *mut c_void
    }

    /// Overwrites the start of the buffer at once, without waiting for any stream.
    pub fn write(&self, bytes: &[u8]) {
        ffi::upload(self.address, bytes).expect("the bytes fit");
    }

    /// The contents right now, without waiting for any stream.
    pub fn read(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.size];
        ffi::download(self.address, &mut bytes).expect("the buffer is readable");
        bytes
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        ffi::release(self.address).expect("the buffer is live");
    }
}

/// A stream on the current device. Its work runs only when someone waits for it.
#[derive(Debug)]
pub struct Stream(usize);

impl Stream {
    /// Creates a stream.
    pub fn create() -> Self {
        Self(ffi::create_stream().expect("a device is current"))
    }

    /// The `aclrtStream`.
    pub fn as_ptr(&self) -> *mut c_void {
        self.0 as *mut c_void
    }

    /// Runs the queued work, and returns the message of the first kernel that faulted.
    pub fn synchronize(&self) -> Result<(), String> {
        ffi::synchronize(self.0).map_err(|error| error.what().to_owned())
    }

    /// Records what `launch` queues on this stream instead of running it.
    pub fn capture(&self, launch: impl FnOnce()) -> Graph {
        ffi::begin_capture(self.0).expect("no capture is under way");
        launch();
        Graph(ffi::end_capture(self.0).expect("the capture is under way"))
    }

    /// Queues the captured work.
    pub fn replay(&self, graph: &Graph) {
        ffi::replay(graph.0, self.0).expect("the stream's device is current");
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        ffi::destroy_stream(self.0).expect("the stream is live");
    }
}

/// Captured work.
#[derive(Debug)]
pub struct Graph(usize);

impl Drop for Graph {
    fn drop(&mut self) {
        ffi::destroy_graph(self.0).expect("the graph is live");
    }
}
