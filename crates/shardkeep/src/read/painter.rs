//! Copies or casts decoded elements into every target that wants them.
//!
//! Blocks do not overlap, and each belongs to one read, which one thread has taken. That is what
//! lets threads paint side by side: a region that is passed here lies in the caller's own block.
#![allow(unsafe_code)]

use std::collections::HashMap;

use shardkeep_array::{Canvas, Cast, Casting, DType, LossyCast, Region};

use super::contents::Contents;
use crate::error::Hint;
use crate::{Error, Result};

/// Shorter runs are cheaper to decode together and copy.
const SHORTEST_RUN: usize = 1 << 10;

/// Memory to fill with a region of an array, row-major. The part of `region` past the array's end
/// is left as it is.
pub struct Target<'a> {
    pub array: usize,
    pub region: Region,
    pub dtype: DType,
    pub bytes: &'a mut [u8],
}

pub(super) struct Painter<'a> {
    place: &'a str,
    contents: &'a Contents,
    /// By array.
    canvases: HashMap<usize, Vec<(Canvas<'a>, DType)>>,
    casts: HashMap<(DType, DType), Cast>,
}

/// The one target that wants a region, and all of it, as it is stored.
pub(super) struct Sole<'p, 'a>(&'p Canvas<'a>);

impl<'p> Sole<'p, '_> {
    /// Visits the memory for `part` of the region, in row-major order.
    pub fn runs(&self, part: &Region, mut visit: impl FnMut(&'p mut [u8])) {
        // SAFETY: see the top of this file.
        unsafe { self.0.paint(part, part, |_, run| visit(run)) };
    }
}

impl<'a> Painter<'a> {
    pub fn new(
        place: &'a str,
        contents: &'a Contents,
        targets: Vec<Target<'a>>,
        casting: Casting,
    ) -> Result<Self> {
        let (mut canvases, mut casts) = (HashMap::<_, Vec<_>>::new(), HashMap::new());
        for Target { array, region, dtype, bytes } in targets {
            let info =
                contents.arrays.get(array).filter(|info| info.shape.len() == region.shape().len());
            let Some((info, canvas)) = info.zip(Canvas::new(bytes, region, dtype.size())) else {
                let name = contents.name_of(array);
                return Err(Error::Mismatch(format!("a region does not fit {name}")));
            };
            if info.dtype != dtype {
                let cast = || Cast::new(info.dtype, dtype, casting);
                casts.entry((info.dtype, dtype)).or_insert_with(cast);
            }
            canvases.entry(array).or_default().push((canvas, dtype));
        }
        Ok(Self { place, contents, canvases, casts })
    }

    pub fn wanted(&self) -> Vec<(usize, &Region)> {
        let of_array = self
            .canvases
            .iter()
            .map(|(&array, all)| all.iter().map(move |c| (array, c.0.region())));
        of_array.flatten().collect()
    }

    fn canvases_of(&self, array: usize) -> &[(Canvas<'a>, DType)] {
        self.canvases.get(&array).map_or(&[], Vec::as_slice)
    }

    /// Where `region` can be read or decoded to without a copy, if anywhere.
    pub fn sole(&self, array: usize, region: &Region) -> Option<Sole<'_, 'a>> {
        let info = &self.contents.arrays[array];
        let mut wanting =
            self.canvases_of(array).iter().filter(|c| c.0.region().intersect(region).is_some());
        let (Some((canvas, dtype)), None) = (wanting.next(), wanting.next()) else { return None };
        let fits = canvas.region().contains(region) && info.region().contains(region);
        let is_worth = || canvas.region() == region || canvas.run_length(region) >= SHORTEST_RUN;
        (*dtype == info.dtype && fits && is_worth()).then_some(Sole(canvas))
    }

    /// `elements` are those of `region`, which may reach past the array's end.
    pub fn paint(&self, array: usize, region: &Region, elements: &[u8]) -> Result<()> {
        let info = &self.contents.arrays[array];
        let (from, bounds, mut result) = (info.dtype, info.region(), Ok(()));
        for (canvas, to) in self.canvases_of(array) {
            let cast = if from == *to { None } else { self.casts.get(&(from, *to)) };
            let paint = |at: usize, run: &mut [u8]| {
                let source = &elements[at * from.size()..];
                match cast {
                    None => run.copy_from_slice(&source[..run.len()]),
                    Some(cast) if result.is_ok() => {
                        result = cast.run(&source[..run.len() / to.size() * from.size()], run);
                    }
                    Some(_) => {}
                }
            };
            // SAFETY: see the top of this file.
            unsafe { canvas.paint(region, &bounds, paint) };
        }
        result.map_err(|lossy| self.cannot_cast(array, &lossy))
    }

    /// Gives all of `region` the value of one element.
    pub fn fill(&self, array: usize, region: &Region, element: &[u8]) -> Result<()> {
        let info = &self.contents.arrays[array];
        let wanting = |c: &&(Canvas<'_>, DType)| c.0.region().intersect(region).is_some();
        for (canvas, to) in self.canvases_of(array).iter().filter(wanting) {
            let mut value = element.to_vec();
            if let Some(cast) = self.casts.get(&(info.dtype, *to)) {
                value.resize(to.size(), 0);
                cast.run(element, &mut value).map_err(|lossy| self.cannot_cast(array, &lossy))?;
            }
            let paint = |_, run: &mut [u8]| match value[..] {
                [first, ..] if value.iter().all(|&byte| byte == first) => run.fill(first),
                _ => run.chunks_exact_mut(value.len()).for_each(|to| to.copy_from_slice(&value)),
            };
            // SAFETY: see the top of this file.
            unsafe { canvas.paint(region, &info.region(), paint) };
        }
        Ok(())
    }

    fn cannot_cast(&self, array: usize, lossy: &LossyCast) -> Error {
        Error::Mismatch(format!(
            "{}: cannot cast {}: {lossy}.",
            self.place,
            self.contents.name_of(array)
        ))
        .with_hint(Hint::UnsafeCast)
    }
}
