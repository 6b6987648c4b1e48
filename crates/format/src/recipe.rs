//! How the command spells a computed checkpoint: `merged(BASE, ADAPTER)` and `average(A, 3*B)`.

use crate::error::{Result, damaged, ensure};
use crate::limits;

const MERGED: &str = "merged(";
const AVERAGE: &str = "average(";

#[derive(Debug, PartialEq)]
pub enum Recipe {
    Path(String),
    /// A base and an adapter.
    Merged(Box<[Recipe; 2]>),
    /// Each source with its weight.
    Average(Vec<(f64, Recipe)>),
}

impl Recipe {
    /// `None` if `text` is a plain path.
    pub fn parse(mut text: &str) -> Result<Option<Self>> {
        if !text.starts_with(MERGED) && !text.starts_with(AVERAGE) {
            return Ok(None);
        }
        let recipe = take_recipe(&mut text, 0)?;
        ensure!(text.trim().is_empty(), "goes on after its last parenthesis");
        Ok(Some(recipe))
    }
}

fn take_recipe(text: &mut &str, depth: usize) -> Result<Recipe> {
    ensure!(depth <= limits::RECIPE_DEPTH, "is nested more than {} deep", limits::RECIPE_DEPTH);
    let recipe = if take(text, MERGED) {
        let base = take_recipe(text, depth + 1)?;
        ensure!(take(text, ","), "lacks a comma between the base and the adapter");
        Recipe::Merged(Box::new([base, take_recipe(text, depth + 1)?]))
    } else if take(text, AVERAGE) {
        let mut parts = Vec::new();
        while parts.is_empty() || take(text, ",") {
            parts.push((take_weight(text), take_recipe(text, depth + 1)?));
        }
        Recipe::Average(parts)
    } else {
        return take_path(text).map(Recipe::Path);
    };
    ensure!(take(text, ")"), "lacks a closing parenthesis");
    Ok(recipe)
}

fn take(text: &mut &str, word: &str) -> bool {
    text.trim_start().strip_prefix(word).inspect(|rest| *text = rest).is_some()
}

fn take_weight(text: &mut &str) -> f64 {
    let Some((number, rest)) = text.split_once('*') else { return 1.0 };
    number.trim().parse().inspect(|_| *text = rest).unwrap_or(1.0)
}

fn take_path(text: &mut &str) -> Result<String> {
    let (path, rest) = if take(text, "\"") {
        text.split_once('"').ok_or_else(|| damaged!("lacks a closing quotation mark"))?
    } else {
        let (path, rest) = text.split_at(text.find([',', '(', ')']).unwrap_or(text.len()));
        ensure!(!rest.starts_with('('), "has a path with a parenthesis. Put it in double quotes");
        (path.trim(), rest)
    };
    ensure!(!path.is_empty(), "lacks a path");
    *text = rest;
    Ok(path.into())
}
