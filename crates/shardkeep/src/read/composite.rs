//! Arrays that are not stored as such, but are made of the elements of stored ones.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use shardkeep_array::{Folding, Region, Scaling};

/// A stored array, and where it lies among the factors of a composite.
#[derive(Clone, Debug)]
pub(crate) struct Input {
    pub array: usize,
    pub folding: Folding,
}

/// An array whose every element is one element of a stored array, perhaps scaled.
#[derive(Clone, Debug)]
pub(crate) struct Composite {
    folding: Folding,
    inputs: Vec<Input>,
    scaling: Option<Scaling>,
}

/// A box of factors that a reader wants, and that one stored array has.
pub(crate) struct Window<'a> {
    pub input: &'a Input,
    pub factors: Region,
    /// The least region of the stored array that has it all.
    pub bounds: Region,
}

/// An array that a view leaves out because it should equal another. It has that one's shape, or is
/// a stack of such on a first axis.
pub(crate) struct Twin {
    pub array: usize,
    /// A printable sentence for when they differ.
    pub complaint: String,
}

/// By the array that they must equal.
pub(crate) type Twins = HashMap<usize, Vec<Twin>>;

impl Window<'_> {
    /// The boxes of its factors that lie in `region` of the stored array.
    pub fn parts_within(&self, region: &Region) -> impl Iterator<Item = Region> + use<'_> {
        let boxes = self.bounds.intersect(region).map(|both| self.input.folding.unfold(&both));
        boxes.into_iter().flatten().filter_map(|part| part.intersect(&self.factors))
    }
}

impl Composite {
    /// Takes those of the `offered` inputs that have some of its elements. `None` unless just one has
    /// each: threads that write different inputs into one buffer rely on that.
    pub fn new(folding: Folding, offered: &[Input], scaling: Option<Scaling>) -> Option<Self> {
        let whole = folding.factors();
        let rank = whole.shape().len();
        let inputs = offered.iter().filter(|input| input.folding.factors().overlaps(whole));
        let inputs: Vec<_> = inputs.cloned().collect();
        let shares = inputs.iter().filter_map(|input| input.folding.factors().intersect(whole));
        let shares: Vec<_> = shares.collect();
        let is_sound = inputs.iter().all(|input| input.folding.factors().shape().len() == rank)
            && Region::are_apart(&mut shares.iter().collect::<Vec<_>>())
            && shares.iter().map(Region::len).sum::<usize>() == whole.len();
        is_sound.then_some(Self { folding, inputs, scaling })
    }

    pub fn folding(&self) -> &Folding {
        &self.folding
    }

    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    pub fn scaling(&self) -> Option<Scaling> {
        self.scaling
    }

    /// Where the elements of `region` come from. No two windows share an element.
    pub fn windows(&self, region: &Region) -> Vec<Window<'_>> {
        let mut windows = Vec::new();
        for wanted in self.folding.unfold(region) {
            windows.extend(self.inputs.iter().filter_map(|input| {
                let factors = wanted.intersect(input.folding.factors())?;
                Some(Window { input, bounds: input.folding.bounds(&factors), factors })
            }));
        }
        windows
    }

    /// For each axis, the indices at which a cut goes through no block of any input. Where
    /// blocks seldom end with a factor's index, the nearest cuts stand in, or a reader that is short
    /// of memory could not cut at all.
    pub fn edges(&self, stored_edges: impl Fn(usize) -> Vec<Vec<usize>>) -> Vec<Vec<usize>> {
        let whole = self.folding.factors();
        if whole.is_empty() {
            return vec![Vec::new(); self.folding.shape().len()];
        }
        // For each factor and each range of it that inputs have, where all of those can be cut.
        let mut cuts = BTreeMap::<_, BTreeSet<usize>>::new();
        for Input { array, folding } in &self.inputs {
            let mut inside = vec![BTreeSet::new(); whole.shape().len()];
            for (leading, edges) in folding.leading_factors().zip(stored_edges(*array)) {
                let Some((factor, step)) = leading else { continue };
                let is_clean = |edge: &&usize| edge.is_multiple_of(step);
                let are_scarce = edges.iter().filter(is_clean).count() * 4 < edges.len();
                let taken = edges.iter().filter(|edge| are_scarce || is_clean(edge));
                inside[factor].extend(taken.map(|edge| edge / step));
            }
            for (factor, (start, own)) in folding.factors().start().iter().zip(inside).enumerate() {
                let shared = cuts.entry((factor, *start)).or_insert_with(|| own.clone());
                shared.retain(|cut| own.contains(cut));
                shared.insert(0);
            }
        }
        let of_axis = |leading: Option<(usize, usize)>| {
            let Some((factor, step)) = leading else { return vec![0] };
            let (first, length) = (whole.start()[factor], whole.shape()[factor]);
            let all = cuts.range((factor, 0)..(factor + 1, 0));
            let all = all.flat_map(|(&(_, start), cuts)| cuts.iter().map(move |cut| start + cut));
            let within = all.filter(|cut| (first + 1..first + length).contains(cut));
            std::iter::once(0).chain(within.map(|cut| (cut - first) * step)).collect()
        };
        self.folding.leading_factors().map(of_axis).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use shardkeep_array::Dims;

    use super::*;

    /// Matrices of 6 by 4, as the layers of `layer row column -> column (layer row)`.
    fn stack(layers: &[Range<usize>]) -> Option<Composite> {
        let fold = |layers, axes: [&[usize]; 2]| {
            Folding::new(Region::new([layers, 0..6, 0..4]), axes.map(Dims::from).into()).unwrap()
        };
        let input = |(array, layer): (usize, &Range<usize>)| Input {
            array,
            folding: fold(layer.clone(), [&[1], &[2]]),
        };
        let inputs: Vec<_> = layers.iter().enumerate().map(input).collect();
        Composite::new(fold(0..2, [&[2], &[0, 1]]), &inputs, None)
    }

    #[test]
    fn inputs_must_be_disjoint_and_complete() {
        assert!(stack(&[0..1, 1..2]).is_some());
        assert!(stack(&[0..1, 0..1]).is_none() && stack(&[0..1, 2..3]).is_none());
    }

    #[test]
    fn blocks_that_end_within_heads_give_the_nearest_edges() {
        let whole = Region::whole(&[8, 10]);
        let fold = |axes: &[&[usize]]| {
            Folding::new(whole.clone(), axes.iter().map(|&axis| axis.into()).collect()).unwrap()
        };
        let input = Input { array: 0, folding: fold(&[&[0, 1]]) };
        let heads = Composite::new(fold(&[&[0], &[1]]), &[input], None).unwrap();
        assert_eq!(heads.edges(|_| vec![vec![0, 17, 34, 51, 68]])[0], [0, 1, 3, 5, 6]);
        assert_eq!(heads.edges(|_| vec![vec![0, 15, 30, 45, 60, 75]])[0], [0, 3, 6]);
    }

    #[test]
    fn edges_are_those_that_every_input_has() {
        let stored = |array| vec![vec![0, 3], if array == 0 { vec![0, 1, 2] } else { vec![0, 2] }];
        assert_eq!(stack(&[0..1, 1..2]).unwrap().edges(stored), [vec![0, 2], vec![0, 6]]);
    }
}
