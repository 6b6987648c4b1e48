//! Fills targets with computed arrays, on all cores and within the budget.
//!
//! What is wanted is cut into parts at the edges of the stored blocks, and neighbours make a batch.
//! Each of several lanes takes a batch, has the loader read its operands, and computes it. From a
//! disk there are many lanes of one thread, so the operands are still in its cache when it computes.
//! A bucket needs many requests at once, and gets two lanes with large batches.

use std::collections::{BTreeMap, HashMap, HashSet};

use shardkeep_array::{Buffer, Casting, DType, Region};
use shardkeep_store::sync::Mutex;

use super::catalog::{Block, Coding};
use super::composite::Composite;
use super::contents::Contents;
use super::cut::{self, Sizes};
use super::evaluate::Evaluator;
use super::formula::{Formula, Operand};
use super::loader::{SCRATCH, SMALLEST_READ};
use super::reading::Reading;
use super::source::Source;
use super::targets::{BlockOutput, Target, Targets};
use crate::runtime::{Budget, ThreadGroup};
use crate::{Error, Result};

/// Elements in a part, unless a stored block has more.
const PART: usize = 512 << 10;
/// The most memory with which the loader keeps to one thread.
const ONE_READER: usize = 2 * (SCRATCH + SMALLEST_READ) - 1;
/// Without a limit a read may take this much, so that it seldom cuts a large chunk.
const LEAST_UNLIMITED: usize = 256 << 20;

/// How one read spends its budget.
struct Lanes {
    count: usize,
    /// A batch takes no further part past this many bytes of operands.
    batch_bytes: usize,
    /// What each lane has for reading and computing.
    budget: Budget,
}

impl Source {
    /// Fills what `targets` want of the `chosen` arrays that have a formula.
    pub(super) fn compute(
        &self,
        chosen: &dyn Fn(usize) -> bool,
        targets: Vec<Target<'_>>,
        casting: Casting,
        reading: &Reading<'_>,
    ) -> Result<()> {
        if !self.has_formulas() {
            return Ok(());
        }
        let dtypes = self.computed_dtypes(targets.iter().map(|t| (t.array, t.dtype)));
        let contents = self.stored.with_dtypes(&dtypes);
        let mut targets = Targets::new(&self.place, &contents, &self.composites, targets, casting)?;
        let mut wanted = BTreeMap::<_, Vec<_>>::new();
        for (array, region) in targets.wanted() {
            if self.is_computed(array) && chosen(array) {
                wanted.entry(array).or_default().push(region);
            }
        }
        self.ensure_plausible(&Vec::from_iter(wanted.keys().copied()))?;
        let mut budget = reading.budget;
        for input in self.inputs.iter() {
            budget = budget.suited_to(input.store.tuning());
        }
        if !budget.is_limited {
            budget.memory = budget.memory.max(LEAST_UNLIMITED);
        }
        let parts = wanted.iter().flat_map(|(&array, regions)| self.parts(array, regions, budget));
        let parts: Vec<_> = parts.filter(|part| targets.need(part)).collect();
        let result = self.run_lanes(&contents, targets.divide(&parts)?, casting, budget, reading);
        self.inputs.iter().fold(result, |result, input| input.unless_gone(result))
    }

    /// For each computed array that goes into `wanted`, the dtype in which to compute it. That is
    /// float64 where something must still scale it or cast it, so that it is rounded only then.
    pub(crate) fn computed_dtypes(
        &self,
        wanted: impl IntoIterator<Item = (usize, DType)>,
    ) -> HashMap<usize, DType> {
        let mut dtypes = HashMap::new();
        for (array, dtype) in HashSet::<_>::from_iter(wanted) {
            let is_scaled = self.composite(array).and_then(Composite::scaling).is_some();
            for origin in self.origins(array) {
                let Some(formula) = self.formulas.get(&origin) else { continue };
                let dtype = match formula.as_copy() {
                    Some(operand) => operand.dtype,
                    None if is_scaled || *dtypes.get(&origin).unwrap_or(&dtype) != dtype => {
                        DType::Float64
                    }
                    None => dtype,
                };
                dtypes.insert(origin, dtype);
            }
        }
        dtypes
    }

    /// Parts of an array that cover `wanted`, as blocks that lie in no file.
    fn parts(&self, array: usize, wanted: &[&Region], budget: Budget) -> Vec<Block> {
        let whole = self.stored.arrays[array].region();
        let bounds = Region::around(wanted.iter().copied()).and_then(|all| all.intersect(&whole));
        let Some(bounds) = bounds else { return Vec::new() };
        let per_element = self.formulas[&array].bytes_for(&bounds).div_ceil(bounds.len());
        let most = (budget.memory / 2).max(SMALLEST_READ) / per_element;
        let most = if self.has_fixed_blocks() { most } else { most.min(PART) };
        let sizes = Sizes { usual: most.min(PART), most };
        let cells = cut::in_boxes(&bounds, &self.edges(array), None, sizes);
        let block = |region| Block {
            array,
            region,
            file: 0,
            offset: 0,
            length: 0,
            padding: 0,
            coding: Coding::Fill,
            hash: None,
        };
        cells.iter().flat_map(|cell| wanted_within(cell, wanted)).map(block).collect()
    }

    fn lanes(&self, largest_part: usize, budget: Budget) -> Lanes {
        let tunings = || self.inputs.iter().map(|input| input.store.tuning());
        let in_flight = tunings().map(|tuning| tuning.in_flight).max().unwrap_or(0);
        let is_bucket = tunings().any(|tuning| tuning.part_size > 0);
        // A source in memory serves one read at a time.
        let is_serial = !self.inputs.iter().all(Source::has_fixed_blocks);
        let (wished, batch_bytes) = match (is_serial, is_bucket) {
            (true, _) => (1, budget.memory / 4),
            (false, true) => (2, budget.memory / 4),
            (false, false) => (budget.threads + in_flight, SMALLEST_READ),
        };
        let operands = batch_bytes.max(largest_part);
        let count = (budget.memory / (operands + ONE_READER + SCRATCH)).clamp(1, wished);
        let has_one_thread = count >= budget.threads && !is_bucket && !is_serial;
        let left = (budget.memory / count).saturating_sub(operands + SCRATCH).max(1);
        // Where large parts leave room for few lanes, the threads of each share a large batch.
        let batch_bytes = if has_one_thread { batch_bytes } else { operands };
        let budget = match has_one_thread {
            // Its share never changes, so it may keep its buffers between reads.
            true => Budget { memory: left.min(ONE_READER), threads: 1, is_limited: false },
            false => {
                Budget { memory: left, threads: budget.threads.div_ceil(count), is_limited: true }
            }
        };
        Lanes { count, batch_bytes, budget }
    }

    fn run_lanes(
        &self,
        contents: &Contents,
        mut outputs: Vec<BlockOutput<'_>>,
        casting: Casting,
        budget: Budget,
        reading: &Reading<'_>,
    ) -> Result<()> {
        let bytes =
            |output: &BlockOutput<'_>| self.formula(output).bytes_for(&output.block().region);
        let lanes = self.lanes(outputs.iter().map(bytes).max().unwrap_or(0), budget);
        // Progress counts the results, and not the many more bytes that may go into them.
        let result_bytes = |output: &BlockOutput<'_>| {
            let Block { array, region, .. } = output.block();
            (region.len() * self.stored.arrays[*array].dtype.size()) as u64
        };
        reading.monitor.expect(outputs.iter().map(result_bytes).sum());
        let mut rest = &mut outputs[..];
        let batches = Vec::from_iter(std::iter::from_fn(|| {
            let mut total = 0;
            let fitting = rest.iter().take_while(|output| {
                total += bytes(output);
                total <= lanes.batch_bytes
            });
            rest.split_off_mut(..fitting.count().max(1))
        }));
        let count = lanes.count.min(batches.len());
        let queue = Mutex::new(batches.into_iter());
        let group = ThreadGroup::new(reading.monitor);
        let uncounted = reading.monitor.uncounted();
        let lane = || {
            let own = Reading::new(lanes.budget, &uncounted);
            let mut memory = Buffer::default();
            let idle = Mutex::new(Vec::<Evaluator>::new());
            for batch in std::iter::from_fn(|| queue.lock().next()) {
                group.check()?;
                let operands = self.read_operands(batch, &mut memory, &own)?;
                let threads = own.budget.threads.min(batch.len());
                let work = Mutex::new(batch.iter_mut().zip(operands));
                ThreadGroup::new(own.monitor).run(threads, "sk-compute", |group| {
                    let mut evaluator = idle.lock().pop().unwrap_or_default();
                    for (output, operands) in std::iter::from_fn(|| work.lock().next()) {
                        group.check()?;
                        let dtype = contents.arrays[output.block().array].dtype;
                        evaluator.run(self.formula(output), &operands, (dtype, casting), output)?;
                        reading.monitor.advance(result_bytes(output));
                    }
                    idle.lock().push(evaluator);
                    Ok(())
                })?;
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            // With a lease for each lane, reads that share a pool also share their budget.
            for lease in reading.leases(lanes.count).take(count) {
                group.spawn(scope, "sk-compute", move || {
                    let _lease = lease;
                    lane()
                });
            }
        });
        group.finish()
    }

    fn formula(&self, output: &BlockOutput<'_>) -> &Formula {
        &self.formulas[&output.block().array]
    }

    /// For each part of `batch`, the elements of what it needs.
    fn read_operands<'m>(
        &self,
        batch: &[BlockOutput<'_>],
        memory: &'m mut Buffer,
        reading: &Reading<'_>,
    ) -> Result<Vec<Vec<&'m [u8]>>> {
        let needs = |output: &BlockOutput<'_>| self.formula(output).needs(&output.block().region);
        let needs: Vec<_> = batch.iter().map(needs).collect();
        let sizes =
            needs.iter().flatten().map(|(operand, region)| region.len() * operand.dtype.size());
        let total = sizes.sum();
        if memory.len() < total {
            // The old memory goes first, and the new has no room to spare, since both count.
            *memory = Buffer::default();
            *memory = Buffer::paged(total).map_err(Error::resources)?;
        }
        let mut free = &mut memory[..];
        let mut by_input: Vec<_> = self.inputs.iter().map(|_| Vec::new()).collect();
        for (operand, region) in needs.iter().flatten() {
            let (array, dtype) = (operand.array, operand.dtype);
            let bytes = free.split_off_mut(..region.len() * dtype.size()).unwrap_or_default();
            by_input[operand.input].push(Target { array, region: region.clone(), dtype, bytes });
        }
        for (input, targets) in self.inputs.iter().zip(by_input).filter(|(_, all)| !all.is_empty())
        {
            input.read_stored(&|_| true, targets, Casting::Checked, reading)?;
        }
        let mut filled: &'m [u8] = memory;
        let mut next = |size| filled.split_off(..size).unwrap_or_default();
        let of_part = |needs: &Vec<(&Operand, Region)>| {
            needs
                .iter()
                .map(|(operand, region)| next(region.len() * operand.dtype.size()))
                .collect()
        };
        Ok(needs.iter().map(of_part).collect())
    }
}

/// What is wanted of `cell`: one box, unless that would have elements that nobody wants.
fn wanted_within(cell: &Region, wanted: &[&Region]) -> Vec<Region> {
    let distinct: HashSet<_> = wanted.iter().filter_map(|region| region.intersect(cell)).collect();
    let Some(bounds) = Region::around(&distinct) else { return Vec::new() };
    let has_gaps = distinct.iter().map(Region::len).sum::<usize>() < bounds.len();
    if has_gaps && Region::are_apart(&mut Vec::from_iter(&distinct)) {
        return distinct.into_iter().collect();
    }
    vec![bounds]
}
