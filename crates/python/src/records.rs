//! The named tuples of `shardkeep._records`, in which structured values cross the boundary.
//!
//! pyo3's derive is not used for them. It interns each field's name on first use, under a lock that
//! it holds while it waits for the GIL, and a child that is forked just then would hang.

use pyo3::prelude::*;

/// Declares a struct that is read from the Python record of the same name and fields.
macro_rules! record {
    ($(#[$note:meta])* struct $name:ident $(<$py:lifetime>)? { $($field:ident: $kind:ty),+ $(,)? }) => {
        $(#[$note])*
        pub struct $name $(<$py>)? { $(pub $field: $kind),+ }

        impl<'py> FromPyObject<'_, 'py> for $name $(<$py>)? {
            type Error = PyErr;

            fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
                // Fields are read by position, which costs least. Tests compare the names too.
                #[cfg(debug_assertions)]
                {
                    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
                    static IS_CHECKED: AtomicBool = AtomicBool::new(false);
                    if !IS_CHECKED.swap(true, Relaxed) {
                        let class = $crate::records::class(object.py(), stringify!($name))?;
                        let fields: Vec<String> = class.getattr("_fields")?.extract()?;
                        assert_eq!(fields, [$(stringify!($field)),+]);
                    }
                }
                let ($($field,)+) = object.extract()?;
                Ok(Self { $($field),+ })
            }
        }
    };
}
pub(crate) use record;

/// A record's or an enum's Python class.
pub fn class<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("shardkeep._records")?.getattr(name)
}

/// Members of an enum, looked up once for a whole tree.
pub fn members<'py, const N: usize>(
    py: Python<'py>,
    name: &str,
    members: [&str; N],
) -> PyResult<[Bound<'py, PyAny>; N]> {
    let class = class(py, name)?;
    let mut found = members.map(|_| class.clone());
    for (slot, member) in found.iter_mut().zip(members) {
        *slot = class.getattr(member)?;
    }
    Ok(found)
}
