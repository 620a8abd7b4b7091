//! The C prototype of each entry point's first call.

use std::ffi::c_void;

use mie_core::{DType, Result};

use super::{Argument, Descriptors, Executor, Status};
use crate::entry::{
    Entry, Fractal, Ints, KEEP_DTYPE, Launch, List, Maybe, MaybeList, NO_BAND, NO_BAND_32, Quantised, Scalar, Text,
    with_arguments,
};
use crate::view::View;

macro_rules! prototypes {
    ($($name:ident($($field:ident: $kind:ty, $([$fixed:ident: $fixed_kind:ty = $value:expr],)*)+))+) => {
        impl Entry {
            /// The C types of the first call's arguments, before the final two.
            pub fn parameters(self) -> &'static [&'static str] {
                match self {
                    $(Self::$name => &[$(<$kind>::C_TYPE, $(<$fixed_kind>::C_TYPE,)*)+]),+
                }
            }
        }

        impl Launch {
            /// Describes the arguments and makes the first of the two calls.
            ///
            /// # Safety
            /// `function` is this entry's `GetWorkspaceSize`, with the prototype declared here.
            pub unsafe fn first_call(
                &self,
                function: unsafe extern "C" fn(),
                descriptors: &mut Descriptors,
                workspace_size: &mut u64,
                executor: &mut Executor,
            ) -> Result<Status> {
                match self {$(
                    Self::$name { $($field),+ } => {
                        type Prototype = unsafe extern "C" fn(
                            $(<$kind as Argument>::Raw, $(<$fixed_kind as Argument>::Raw,)*)+
                            *mut u64,
                            *mut *mut c_void,
                        ) -> Status;
                        $(
                            let $field = $field.to_raw(descriptors)?;
                            $(let $fixed = <$fixed_kind>::to_raw(&$value, descriptors)?;)*
                        )+
                        // SAFETY: the caller vouches for the prototype, and `descriptors` keeps every handle alive.
                        Ok(unsafe {
                            let function = std::mem::transmute::<unsafe extern "C" fn(), Prototype>(function);
                            function($($field, $($fixed,)*)+ workspace_size, executor)
                        })
                    }
                )+}
            }
        }
    };
}

with_arguments!(prototypes);
