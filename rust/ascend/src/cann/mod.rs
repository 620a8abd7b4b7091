//! Everything that touches CANN's libraries.

mod acl;
mod descriptors;
mod headers;
mod installation;
mod launch;
mod library;
mod prototypes;
mod runtime;
mod search;

use acl::{Executor, Status};
use descriptors::{Argument, Descriptors};
pub(crate) use installation::{describe_operator_files, describe_version};
pub(crate) use launch::Failure;
pub use launch::{Context, Prepared};
pub(crate) use runtime::Runtime;
pub(crate) use search::{bind, preview};
