//! Reads arrays batch by batch, one batch ahead of whoever uses them.

use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use crossbeam_channel::RecvTimeoutError;
use shardkeep_array::{Arena, Buffer, Casting, DType, Region, ensure_capacity};

use super::Conversion;
use super::memory::MemorySplit;
use super::spill::Spill;
use crate::read::{Reading, Source, Target, cut};
use crate::runtime::{Budget, Monitor, POLL, ThreadGroup};
use crate::{Error, Result};

/// Elements that a thread of [`scan`] takes at a time.
const RUN: usize = 1 << 16;
/// What such a thread may need to widen them.
const RUN_SCRATCH: usize = 4 << 20;

/// One region of an array in each of `N` checkpoints.
#[derive(Clone, Debug)]
pub struct Part<const N: usize> {
    /// The caller's number for what this is a part of.
    pub leaf: usize,
    pub region: Region,
    pub arrays: [ReadAs; N],
}

/// An array of a checkpoint, and the dtype to read it as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReadAs {
    pub array: usize,
    pub dtype: DType,
}

impl<const N: usize> Part<N> {
    fn item_size(&self) -> usize {
        self.arrays.iter().map(|read| read.dtype.size()).sum()
    }

    fn nbytes(&self) -> usize {
        self.region.len() * self.item_size()
    }
}

/// Parts with their elements, row-major.
pub(crate) type Batch<'a, const N: usize> = Vec<(&'a Part<N>, [Buffer; N])>;

struct Stream<'a, const N: usize> {
    sources: [&'a Source; N],
    casting: Casting,
    memory: MemorySplit,
    monitor: &'a Monitor,
    scratch: Option<&'a Path>,
}

impl<const N: usize> Stream<'_, N> {
    fn run(
        &self,
        parts: &[Part<N>],
        mut consume: impl FnMut(Batch<'_, N>) -> Result<()>,
    ) -> Result<()> {
        let nbytes =
            |batch: &Batch<'_, N>| batch.iter().map(|(part, _)| part.nbytes() as u64).sum();
        self.monitor.expect(parts.iter().map(|part| part.nbytes() as u64).sum());
        let unwatched = Monitor::default();
        let reading = &Reading::new(self.memory.quarter, &unwatched);
        let spills = &std::array::from_fn(|side| {
            let wanted = |part: &Part<N>| {
                let ReadAs { array, dtype } = part.arrays[side];
                (array, dtype, part.region.clone())
            };
            let batches = self.batches(parts).map(|batch| batch.iter().map(wanted).collect());
            Spill::new(self.sources[side], batches, self.memory, self.scratch)
        });
        thread::scope(|scope| {
            let (sender, batches) = crossbeam_channel::bounded(0);
            let read_ahead = move || {
                let _ = self.batches(parts).enumerate().try_for_each(|(number, parts)| {
                    reading.monitor.check().ok()?;
                    let batch = reading.monitor.watching(|| {
                        spills
                            .iter()
                            .try_for_each(|spill| spill.prepare(number, self.casting, reading))?;
                        self.read(parts, spills, reading)
                    });
                    let is_whole = batch.is_ok();
                    sender.send(batch).ok().filter(|()| is_whole)
                });
            };
            let reader = thread::Builder::new().name("sk-read-ahead".into());
            reader.spawn_scoped(scope, read_ahead).map_err(Error::resources)?;
            let mut drain = || loop {
                self.monitor.check()?;
                match batches.recv_timeout(POLL) {
                    Ok(batch) => {
                        let (bytes, batch) = batch.map(|batch| (nbytes(&batch), batch))?;
                        consume(batch)?;
                        self.monitor.advance(bytes);
                    }
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return Ok(()),
                }
            };
            drain().inspect_err(|_| reading.monitor.cancel())
        })
    }

    fn batches<'p>(&self, parts: &'p [Part<N>]) -> impl Iterator<Item = &'p [Part<N>]> {
        let usual = self.memory.sizes(1).usual;
        let mut rest = parts;
        std::iter::from_fn(move || {
            let mut bytes = 0;
            let fitting = rest.iter().take_while(|part| {
                bytes += part.nbytes();
                bytes <= usual
            });
            rest.split_off(..fitting.count().max(1))
        })
    }

    fn read<'p>(
        &self,
        parts: &'p [Part<N>],
        spills: &[Spill<'_>; N],
        reading: &Reading<'_>,
    ) -> Result<Batch<'p, N>> {
        let mut arena = Arena::new(parts.iter().map(Part::nbytes).sum());
        let mut batch: Batch<'_, N> =
            parts.iter().map(|part| (part, std::array::from_fn(|_| Buffer::default()))).collect();
        for (side, source) in spills.iter().enumerate() {
            let targets = batch.iter_mut().map(|(part, buffers)| {
                let ReadAs { array, dtype } = part.arrays[side];
                let bytes = &mut buffers[side];
                *bytes =
                    arena.allocate(part.region.len() * dtype.size()).map_err(Error::resources)?;
                Ok(Target { array, region: part.region.clone(), dtype, bytes })
            });
            source.read(targets.collect::<Result<_>>()?, self.casting, reading)?;
        }
        Ok(batch)
    }
}

impl Conversion<'_> {
    /// The parts of an array of the source: in row-major order, or else cut only at `allowed` edges.
    pub(crate) fn parts(
        &self,
        leaf: usize,
        array: usize,
        allowed: Option<&cut::Edges>,
    ) -> impl Iterator<Item = Part<1>> + use<> {
        let info = self.info(array);
        let edges = self.source.edges(array);
        let sizes = self.memory.sizes(info.dtype.size());
        let regions = match allowed {
            None => cut::in_order(&info.region(), &edges, sizes),
            allowed => cut::in_boxes(&info.region(), &edges, allowed, sizes),
        };
        let arrays = [ReadAs { array, dtype: info.dtype }];
        regions.into_iter().map(move |region| Part { leaf, region, arrays })
    }

    /// Hands `parts` to `consume` in their order. It must be done with a batch when it returns.
    pub(crate) fn stream(
        &self,
        parts: &[Part<1>],
        consume: impl FnMut(Batch<'_, 1>) -> Result<()>,
    ) -> Result<()> {
        let Self { source, memory, monitor, .. } = *self;
        let casting = self.options.casting;
        let scratch = self.scratch.as_deref();
        Stream { sources: [source], casting, memory, monitor, scratch }.run(parts, consume)
    }
}

/// The elements of a small array.
pub fn read_whole(source: &Source, array: usize) -> Result<Vec<u8>> {
    let info = &source.contents().arrays[array];
    source.ensure_plausible(&[array])?;
    ensure_capacity(info.nbytes()).map_err(Error::resources)?;
    let mut bytes = vec![0; info.nbytes()];
    let target = Target { array, region: info.region(), dtype: info.dtype, bytes: &mut bytes };
    let unwatched = Monitor::default();
    let reading = Reading::new(Budget::new(None)?, &unwatched);
    source.read(vec![target], Casting::Checked, &reading).map(|()| bytes)
}

/// Shows `visit` all elements of `wanted`, in runs, on all cores and in no order. It gets the
/// part's `leaf`, and the same elements of each source.
pub fn scan<const N: usize>(
    sources: [&Source; N],
    wanted: &[Part<N>],
    memory_limit: Option<usize>,
    monitor: &Monitor,
    visit: impl Fn(usize, [&[u8]; N]) + Sync,
) -> Result<()> {
    let memory = MemorySplit::new(memory_limit)?;
    let mut parts = Vec::new();
    for (side, source) in sources.iter().enumerate() {
        source
            .ensure_plausible(&Vec::from_iter(wanted.iter().map(|part| part.arrays[side].array)))?;
    }
    for same_arrays in wanted.chunk_by(|a, b| a.arrays == b.arrays) {
        // A block that is cut is decoded twice, so follow the source with the larger blocks.
        let edges = sources.iter().zip(same_arrays[0].arrays).map(|(s, read)| s.edges(read.array));
        let edges = edges.min_by_key(|edges| edges.iter().map(Vec::len).product::<usize>());
        let edges = edges.unwrap_or_default();
        for part in same_arrays {
            let regions = cut::in_boxes(&part.region, &edges, None, memory.sizes(part.item_size()));
            parts.extend(regions.into_iter().map(|region| Part { region, ..*part }));
        }
    }
    parts.sort_by_key(|part| sources[0].read_order(part.arrays[0].array));
    Stream { sources, casting: Casting::Checked, memory, monitor, scratch: None }.run(
        &parts,
        |batch| {
            let starts = |part: &Part<N>| (0..part.region.len()).step_by(RUN);
            let runs = batch
                .iter()
                .flat_map(|item @ (part, _)| starts(part).map(move |start| (item, start)));
            let runs = runs.collect::<Vec<_>>();
            let next = AtomicUsize::new(0);
            let threads = memory.quarter.threads.min(memory.quarter.memory / RUN_SCRATCH);
            ThreadGroup::new(monitor).run(threads.min(runs.len()), "sk-scan", |group| {
                while let Some(&((part, buffers), start)) = runs.get(next.fetch_add(1, Relaxed)) {
                    group.check()?;
                    let end = part.region.len().min(start + RUN);
                    let run = |side: usize| {
                        let size = part.arrays[side].dtype.size();
                        &buffers[side][start * size..end * size]
                    };
                    visit(part.leaf, std::array::from_fn(run));
                }
                Ok(())
            })
        },
    )
}
