//! Carries the bytes of downloads from the network's threads to those that decode them.
//!
//! A download is cut into pieces, and each is handed over as soon as its last byte is there. The
//! memory for a piece is reserved before its download starts, so the network never has to wait.

use std::collections::VecDeque;
use std::io::{self, BufRead, ErrorKind, Read};
use std::ops::{Deref, Range};
use std::sync::Arc;

use crossbeam_channel::{Receiver, Sender};
use shardkeep_array::{Arena, Buffer};
use shardkeep_store::Sink;
use shardkeep_store::sync::{Condvar, Mutex};

use crate::Result;
use crate::runtime::{POLL, ThreadGroup, receive};

/// The usual size of a piece, which is that of a tile.
pub(super) const PIECE: usize = 1 << 20;

/// The memory for the pieces of all downloads of an operation.
#[derive(Default)]
pub(super) struct PieceMemory {
    /// Held by a run until all of its memory is reserved.
    pub turn: Mutex<()>,
    state: Mutex<MemoryState>,
    released: Condvar,
}

#[derive(Default)]
struct MemoryState {
    reserved: usize,
    /// Buffers of the usual size, to be used again.
    idle: Vec<Buffer>,
    most_idle: usize,
}

/// The size of the buffer for a piece.
fn capacity(range: &Range<u64>) -> usize {
    let length = (range.end - range.start) as usize;
    if length > PIECE / 2 { length.max(PIECE) } else { length }
}

impl PieceMemory {
    pub fn keep_idle(&self, buffers: usize) {
        self.state.lock().most_idle = buffers;
    }

    /// Waits until pieces for all of `ranges` fit within `limit`, or until there are no others.
    pub fn reserve(
        self: &Arc<Self>,
        ranges: Vec<Range<u64>>,
        limit: usize,
        group: &ThreadGroup<'_>,
    ) -> Result<Vec<Piece>> {
        let bytes: usize = ranges.iter().map(capacity).sum();
        let mut state = self.state.lock();
        while state.reserved > 0 && state.reserved + bytes > limit {
            group.check()?;
            state = self.released.wait_for(state, POLL);
        }
        state.reserved += bytes;
        let piece = |range| Piece { range, buffer: None, filled: 0, memory: Arc::clone(self) };
        Ok(ranges.into_iter().map(piece).collect())
    }

    fn buffer(&self, size: usize) -> io::Result<Buffer> {
        let idle = (size == PIECE).then(|| self.state.lock().idle.pop()).flatten();
        idle.map_or_else(|| Arena::new(size).allocate(size), Ok)
    }
}

/// A range of a file, and those of its bytes that have arrived. Dropping it frees its reservation.
pub(super) struct Piece {
    pub range: Range<u64>,
    /// Taken when the first byte arrives.
    buffer: Option<Buffer>,
    filled: usize,
    memory: Arc<PieceMemory>,
}

impl Piece {
    fn next_byte(&self) -> u64 {
        self.range.start + self.filled as u64
    }

    /// Takes its share of `bytes`, which lie at `position` in the file.
    fn fill(&mut self, position: u64, bytes: &[u8]) -> io::Result<()> {
        let start = self.next_byte();
        let end = self.range.end.min(position + bytes.len() as u64);
        if start >= end {
            return Ok(());
        }
        let own = &bytes[(start - position) as usize..(end - position) as usize];
        let buffer = match &mut self.buffer {
            Some(buffer) => buffer,
            none => none.insert(self.memory.buffer(capacity(&self.range))?),
        };
        buffer[self.filled..][..own.len()].copy_from_slice(own);
        self.filled += own.len();
        Ok(())
    }
}

impl Deref for Piece {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.buffer.as_ref().map_or(&[], |buffer| &buffer[..self.filled])
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        let mut buffer = self.buffer.take();
        let mut state = self.memory.state.lock();
        if state.idle.len() < state.most_idle {
            state.idle.extend(buffer.take_if(|buffer| buffer.len() == PIECE));
        }
        state.reserved -= capacity(&self.range);
        drop(state);
        drop(buffer);
        self.memory.released.notify_one();
    }
}

/// Puts a job's number in the queue of those that can run, when its last holder lets go.
pub(super) struct Signal {
    pub job: usize,
    pub queue: Sender<usize>,
}

impl Drop for Signal {
    fn drop(&mut self) {
        let _ = self.queue.send(self.job);
    }
}

/// A piece that has been asked for.
pub(super) struct Awaited(Receiver<io::Result<Piece>>);

impl Awaited {
    /// The inner error is that of the download.
    pub fn wait(self, group: &ThreadGroup<'_>) -> Result<io::Result<Piece>> {
        Ok(receive(group, &self.0)?.unwrap_or_else(|| Err(ended_early())))
    }
}

fn ended_early() -> io::Error {
    io::Error::other("its download ended early")
}

/// Cuts one download into its pieces, which may overlap and have gaps between them.
#[derive(Default)]
pub(super) struct Cutter {
    /// The bytes that have yet to come.
    pub range: Range<u64>,
    unfinished: VecDeque<Unfinished>,
}

struct Unfinished {
    piece: Piece,
    sender: Sender<io::Result<Piece>>,
    _signal: Option<Arc<Signal>>,
}

impl Cutter {
    /// Adds a piece that starts no earlier than the last. `signal` is held until it is handed over.
    pub fn add(&mut self, piece: Piece, signal: Option<Arc<Signal>>) -> Awaited {
        if self.unfinished.is_empty() {
            self.range.start = piece.range.start;
        }
        self.range.end = self.range.end.max(piece.range.end);
        let (sender, receiver) = crossbeam_channel::bounded(1);
        self.unfinished.push_back(Unfinished { piece, sender, _signal: signal });
        Awaited(receiver)
    }
}

impl Sink for Cutter {
    fn accept(&mut self, bytes: &[u8]) {
        let position = self.range.start;
        let end = position + bytes.len() as u64;
        self.range.start = end;
        let pieces = self.unfinished.iter_mut().map(|unfinished| &mut unfinished.piece);
        let mut reached = pieces.take_while(|piece| piece.range.start < end);
        if let Err(error) = reached.try_for_each(|piece| piece.fill(position, bytes)) {
            self.fail(error);
        }
        while self.unfinished.front().is_some_and(|first| first.piece.range.end <= end)
            && let Some(whole) = self.unfinished.pop_front()
        {
            let _ = whole.sender.send(Ok(whole.piece));
        }
    }

    fn fail(&mut self, error: io::Error) {
        let kind = error.kind();
        let message = error.to_string();
        let mut original = Some(error);
        for unfinished in self.unfinished.drain(..) {
            let error = original.take().unwrap_or_else(|| io::Error::new(kind, message.clone()));
            let _ = unfinished.sender.send(Err(error));
        }
    }
}

/// The pieces of a large chunk, in order, as one stream.
pub(super) struct PieceStream<'a> {
    pieces: Receiver<Awaited>,
    group: &'a ThreadGroup<'a>,
    current: Option<Piece>,
    consumed: usize,
    /// Why the stream broke off. Whoever read it may have taken that for damage.
    outcome: Result<io::Result<()>>,
}

impl<'a> PieceStream<'a> {
    pub fn new(pieces: Receiver<Awaited>, group: &'a ThreadGroup<'a>) -> Self {
        Self { pieces, group, current: None, consumed: 0, outcome: Ok(Ok(())) }
    }

    /// The inner error is that of a download.
    pub fn finish(self) -> Result<io::Result<()>> {
        self.outcome
    }

    fn advance(&mut self) -> Result<io::Result<()>> {
        // The next piece may be waiting for this one's memory.
        self.current = None;
        self.consumed = 0;
        let Some(next) = receive(self.group, &self.pieces)? else { return Ok(Ok(())) };
        Ok(next.wait(self.group)?.map(|piece| self.current = Some(piece)))
    }
}

impl BufRead for PieceStream<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let is_used_up = self.current.as_ref().is_none_or(|piece| piece.len() == self.consumed);
        if is_used_up && matches!(self.outcome, Ok(Ok(()))) {
            self.outcome = self.advance();
        }
        if !matches!(self.outcome, Ok(Ok(()))) {
            return Err(ErrorKind::Other.into());
        }
        Ok(self.current.as_ref().map_or(&[], |piece| &piece[self.consumed..]))
    }

    fn consume(&mut self, count: usize) {
        self.consumed += count;
    }
}

impl Read for PieceStream<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(out).inspect(|&count| self.consume(count))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::Monitor;

    #[test]
    fn each_piece_is_handed_over_with_its_last_byte_and_then_frees_its_memory() {
        let monitor = Monitor::default();
        let group = ThreadGroup::new(&monitor);
        let memory = Arc::<PieceMemory>::default();
        let file: Vec<u8> = (0..40).collect();
        let (queue, ready) = crossbeam_channel::unbounded();
        let mut cutter = Cutter::default();
        let pieces = memory.reserve(vec![2..9, 2..9, 12..20, 20..40], 0, &group).unwrap();
        let add =
            |(job, piece)| cutter.add(piece, Some(Arc::new(Signal { job, queue: queue.clone() })));
        let awaited: Vec<_> = pieces.into_iter().enumerate().map(add).collect();
        assert_eq!(cutter.range, 2..40);
        for (range, jobs) in [(2..8, vec![]), (8..13, vec![0, 1]), (13..30, vec![2])] {
            cutter.accept(&file[range]);
            assert_eq!(ready.try_iter().collect::<Vec<_>>(), jobs);
        }
        cutter.fail(ErrorKind::NotFound.into());
        let bytes = |piece: Awaited| piece.wait(&group).unwrap().map(|piece| piece.to_vec()).ok();
        let found: Vec<_> = awaited.into_iter().map(bytes).collect();
        let expected = [Some(2..9), Some(2..9), Some(12..20), None];
        assert_eq!(found, expected.map(|range| range.map(|range| file[range].to_vec())));
        assert_eq!(memory.state.lock().reserved, 0);
    }
}
