//! What the threads of the write pipeline share: the options, the packs and the buffers.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_channel::{Receiver, Sender};

use super::base::Base;
use super::encode::{Compression, WriteBuffer};
use super::packs::Packs;
use super::plan::Plan;
use super::sizing::Sizing;
use crate::folder::Folder;
use crate::runtime::{Budget, Monitor, ThreadGroup, receive};
use crate::{Error, Result};

pub struct WriteOptions<'a> {
    pub compression: Compression,
    pub budget: Budget,
    /// An earlier checkpoint whose unchanged tiles are shared.
    pub base: Option<Folder>,
    /// Whether to write everything, and not to fail, if the base cannot be opened.
    pub base_is_optional: bool,
    pub monitor: &'a Monitor,
}

pub(super) struct Shared<'a> {
    pub plan: &'a Plan,
    pub options: &'a WriteOptions<'a>,
    pub sizing: Sizing,
    pub packs: &'a Packs<'a>,
    pub base: Option<&'a Base>,
    /// Buffers that are queued or being written.
    pub unwritten: AtomicUsize,
    pub group: ThreadGroup<'a>,
    hand_back: Sender<WriteBuffer>,
    empty: Receiver<WriteBuffer>,
    buffers_made: AtomicUsize,
}

impl<'a> Shared<'a> {
    pub fn new(
        plan: &'a Plan,
        options: &'a WriteOptions<'a>,
        sizing: Sizing,
        packs: &'a Packs<'a>,
        base: Option<&'a Base>,
    ) -> Self {
        let (hand_back, empty) = crossbeam_channel::unbounded();
        Self {
            plan,
            options,
            sizing,
            packs,
            base,
            unwritten: AtomicUsize::new(0),
            group: ThreadGroup::new(options.monitor),
            hand_back,
            empty,
            buffers_made: AtomicUsize::new(0),
        }
    }

    pub fn write(&self, thread: usize, queue: &Receiver<WriteBuffer>) -> Result<()> {
        while let Some(buffer) = receive(&self.group, queue)? {
            self.store_buffer(thread, buffer)?;
            self.unwritten.fetch_sub(1, Relaxed);
        }
        Ok(())
    }

    pub fn store_buffer(&self, thread: usize, mut buffer: WriteBuffer) -> Result<()> {
        self.packs.append(thread, &mut buffer)?;
        self.hand_back.send(buffer).map_err(|_| Error::Cancelled)
    }

    pub fn empty_buffer(&self) -> Result<WriteBuffer> {
        match self.empty.try_recv() {
            Ok(buffer) => Ok(buffer),
            Err(_) if self.buffers_made.fetch_add(1, Relaxed) < self.sizing.buffers => {
                WriteBuffer::new(self.sizing.buffer_size)
            }
            Err(_) => receive(&self.group, &self.empty)?.ok_or(Error::Cancelled),
        }
    }
}
