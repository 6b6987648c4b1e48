//! What a pickle's tensors, NumPy arrays and other objects become.

use std::sync::Arc;

use crate::strided::Layout;
use crate::{ArrayInfo, Role, printable};

#[derive(Debug)]
pub enum Leaf {
    Array { layout: Layout, role: Role, place: Place },
    Unreadable(ArrayInfo),
}

/// Where the bytes of a [`Layout`] are.
#[derive(Debug)]
pub enum Place {
    /// `storage` is a position among the document's. It has room for them from `offset` on.
    Storage {
        storage: usize,
        offset: u64,
    },
    Pickle(Arc<Vec<u8>>),
}

impl Leaf {
    /// `what` completes "It is ...".
    pub(super) fn unreadable(what: &str) -> Self {
        let why = format!("is {what}, which Shardkeep cannot read");
        Self::Unreadable(ArrayInfo::unreadable(Default::default(), why))
    }
}

/// A name from the pickle, fit for a message.
pub(super) fn shortened(name: &str) -> String {
    printable(&name.chars().take(100).collect::<String>())
}
