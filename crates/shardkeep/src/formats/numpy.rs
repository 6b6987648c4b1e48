//! NumPy's `.npy` and `.npz` files, and Equinox's, which are `.npy` files back to back.

use std::sync::Arc;

use shardkeep_format::numpy::npz::Content;
use shardkeep_format::numpy::{MAGIC, ReaderAt, Sequence, array_at};
use shardkeep_format::zip::{Archive, Member};
use shardkeep_format::{Signature, Tree};

use super::adapter::{Adapter, Opened};
use super::builder::Builder;
use super::random_access::parse;
use crate::read::Format;
use crate::{Error, Result};

/// Members of an archive whose headers one thread reads in turn.
const MEMBERS_AT_A_TIME: usize = 32;

pub(super) struct NumPy;

impl Adapter for NumPy {
    fn format(&self) -> Format {
        Format::NumPy
    }

    fn open_file(&self, builder: &mut Builder, name: &str, start: &[u8]) -> Result<Opened> {
        match Signature::of(name, start) {
            Some(Signature::Npy) => {
                builder.watch(name);
                let array = parse(&builder.files, name, |file, size| array_at(file, 0, size))?;
                Ok(Some(builder.add_encoded(&name.into(), array)))
            }
            Some(Signature::Npz) => {
                let members = members(builder, name)?;
                open_archive(builder, name, &members).map(Some)
            }
            // Under another name, only what it holds tells it from any other archive.
            Some(Signature::Zip | Signature::PyTorch) if start.starts_with(b"PK") => {
                match members(builder, name) {
                    Ok(all) if !all.is_empty() && all.iter().all(Member::is_array) => {
                        open_archive(builder, name, &all).map(Some)
                    }
                    Ok(_) | Err(Error::Corrupt(_)) => Ok(None),
                    Err(error) => Err(error),
                }
            }
            _ => Ok(None),
        }
    }
}

fn members(builder: &mut Builder, name: &str) -> Result<Vec<Member>> {
    builder.watch(name);
    parse(&builder.files, name, |file, size| Archive::open(file, size)?.members(Member::name))
}

fn open_archive(builder: &mut Builder, name: &str, members: &[Member]) -> Result<Tree<usize>> {
    let files = &builder.files;
    let groups = Vec::from_iter(members.chunks(MEMBERS_AT_A_TIME));
    let contents = builder.in_parallel(&groups, |group| {
        parse(files, name, |file, size| {
            let archive = Archive::open(file, size)?;
            group.iter().map(|member| archive.content(member)).collect::<Result<Vec<_>, _>>()
        })
    })?;
    let file: Arc<str> = name.into();
    let leaves = contents.into_iter().flatten().map(|content| match content {
        Content::Array(array) => builder.add_encoded(&file, *array),
        Content::Unreadable(info) => builder.add_unreadable(info),
    });
    Ok(Tree::dict(members.iter().map(Member::name).zip(leaves)))
}

pub(super) struct Equinox;

impl Adapter for Equinox {
    fn format(&self) -> Format {
        Format::Equinox
    }

    fn open_file(&self, builder: &mut Builder, name: &str, start: &[u8]) -> Result<Opened> {
        // `numpy.load` would give only the first of several arrays, and we drop none.
        let has_several = |file: &dyn ReaderAt, size| Ok(array_at(file, 0, size)?.range.end < size);
        let is_sequence = Signature::of(name, start) == Some(Signature::Equinox)
            || (start.starts_with(MAGIC) && parse(&builder.files, name, has_several)?);
        if !is_sequence {
            return Ok(None);
        }
        builder.watch(name);
        let Sequence { arrays, metadata } = parse(&builder.files, name, Sequence::decode)?;
        if let Some(metadata) = metadata {
            builder.notes.metadata = metadata;
        }
        let file: Arc<str> = name.into();
        Ok(Some(Tree::list(arrays.into_iter().map(|array| builder.add_encoded(&file, array)))))
    }
}
