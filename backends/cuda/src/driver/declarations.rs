//! Compares our entry points and structures with cudarc's, which bindgen made from cuda.h.
//!
//! The table of entry points writes the test, so a new one is compared with no more work.
//! A type that is not listed here fails to compile.

use super::{Access, Location, Properties};
use cudarc::driver::sys;
use std::ffi::c_void;
use std::mem::offset_of;
use stowmem_core::backend::TaskFn;

/// What the calling convention, and the driver, see of a type.
#[derive(Debug, PartialEq)]
pub(super) enum Shape {
    Integer {
        bytes: usize,
    },
    Float,
    HostFunction,
    /// `void`, or what a handle points to.
    Opaque,
    Pointer(Box<Shape>),
    /// The size and alignment, then each field's offset and size.
    Structure(Vec<(usize, usize)>),
}

impl Shape {
    fn can_stand_for(&self, theirs: &Self) -> bool {
        match (self, theirs) {
            (Self::Integer { bytes: 8 } | Self::Pointer(_), Self::Pointer(to))
                if **to == Self::Opaque =>
            {
                true
            }
            (Self::Pointer(ours), Self::Pointer(theirs)) => ours.can_stand_for(theirs),
            _ => self == theirs,
        }
    }
}

#[diagnostic::on_unimplemented(note = "list `{Self}` in driver/declarations.rs")]
pub(super) trait Shaped {
    fn shape() -> Shape;
}

macro_rules! shapes {
    ($shape:expr => $($type:ty),*) => {
        $(impl Shaped for $type {
            fn shape() -> Shape {
                $shape
            }
        })*
    };
}

shapes!(Shape::Integer { bytes: size_of::<Self>() } =>
    i8, u8, i32, u32, u64, usize,
    sys::CUdevice_attribute,
    sys::CUmemAllocationGranularity_flags,
    sys::CUpointer_attribute,
    sys::CUresult,
    sys::CUstreamCaptureMode,
    sys::CUstreamCaptureStatus
);
shapes!(Shape::Float => f32);
shapes!(Shape::HostFunction => TaskFn, sys::CUhostFn);
shapes!(Shape::Opaque =>
    c_void,
    sys::CUctx_st,
    sys::CUevent_st,
    sys::CUgraph_st,
    sys::CUgraphExec_st,
    sys::CUmemPoolHandle_st,
    sys::CUstream_st
);

macro_rules! pointers {
    ($($pointer:ty),*) => {
        $(impl<T: Shaped> Shaped for $pointer {
            fn shape() -> Shape {
                Shape::Pointer(Box::new(T::shape()))
            }
        })*
    };
}

pointers!(&T, &mut T, *const T, *mut T);

fn size_of_field<S, F>(_: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

/// Pairs each of our structures with theirs, field by field. No field can be left out.
macro_rules! structures {
    ($($ours:ident = $theirs:ident { $($our_field:ident = $their_field:ident),* })*) => {
        $(
            structures!(@one $ours, $($our_field)*);
            structures!(@one sys::$theirs, $($their_field)*);
        )*
    };
    (@one $type:ty, $($field:ident)*) => {
        impl Shaped for $type {
            fn shape() -> Shape {
                let _all_are_named = |Self { $($field: _),* }: Self| ();
                Shape::Structure(vec![
                    (size_of::<Self>(), align_of::<Self>()),
                    $((offset_of!(Self, $field), size_of_field(|it: &Self| &it.$field)),)*
                ])
            }
        }
    };
}

structures! {
    Location = CUmemLocation { kind = type_, ordinal = id }
    Access = CUmemAccessDesc { location = location, flags = flags }
    Properties = CUmemAllocationProp {
        kind = type_,
        handle_kinds = requestedHandleTypes,
        location = location,
        windows_metadata = win32HandleMetaData,
        flags = allocFlags
    }
}

/// No entry point takes one, except inside another structure.
#[test]
fn a_location_is_laid_out_as_cudarcs() {
    assert_eq!(Location::shape(), sys::CUmemLocation::shape());
}

/// A function of cudarc's.
pub(super) trait Binding {
    fn arguments(self) -> Vec<Shape>;
}

macro_rules! bindings {
    ($($first:ident $($rest:ident)*)?) => {
        impl<$($first: Shaped, $($rest: Shaped),*)?> Binding
            for unsafe fn($($first, $($rest),*)?) -> sys::CUresult
        {
            fn arguments(self) -> Vec<Shape> {
                vec![$($first::shape(), $($rest::shape()),*)?]
            }
        }
        $(bindings!($($rest)*);)?
    };
}

bindings!(A B C D E F G H);

pub(super) fn assert_agree(name: &str, ours: &[Shape], theirs: &[Shape]) {
    let agree = std::iter::zip(ours, theirs).all(|(ours, theirs)| ours.can_stand_for(theirs));
    assert!(agree, "{name} takes {theirs:?}, but we declare {ours:?}");
}

/// A missing symbol, or another number of arguments, fails to compile.
macro_rules! compare {
    (@inferred $type:ty) => { _ };
    ($($name:ident $($version:ident)? ($($type:ty),*);)*) => {
        #[test]
        fn every_entry_point_is_declared_as_cudarc_declares_it() {
            use declarations::{Binding, Shaped, assert_agree, compare};
            $(
                let theirs: unsafe fn($(compare!(@inferred $type)),*) -> _ =
                    pastey::paste!(cudarc::driver::sys::[<$name $($version)?>]);
                assert_agree(stringify!($name), &[$(<$type>::shape()),*], &theirs.arguments());
            )*
        }
    };
}

pub(super) use compare;
