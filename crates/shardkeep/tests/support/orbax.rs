//! A whole save in Orbax's format, from one process.

use std::fs;
use std::sync::Arc;

use shardkeep::engine::array::View;
use shardkeep::engine::format::native::Layout;
use shardkeep::engine::format::orbax::encode::StepFields;
use shardkeep::engine::format::zarr::Version;
use shardkeep::engine::format::{ArrayInfo, Role};
use shardkeep::engine::{
    ArraySpec, Budget, Location, OrbaxArrays, OrbaxItem, OrbaxLeaf, OrbaxSession, OrbaxTree, Piece,
    Placement, Replace,
};
use shardkeep::{DType, Error, Region, Result, Tree};

/// Saves arrays of bytes as the item `state`. A handler writes the last one to `own/file` too.
pub fn save(placement: Placement, arrays: &[(&str, Vec<u8>)], force: bool) -> Result<()> {
    let spec = |(_, bytes): &(_, Vec<u8>)| {
        let info =
            ArrayInfo { shape: [bytes.len()][..].into(), dtype: DType::UInt8, role: Role::Array };
        ArraySpec { info, layout: 0, compare: false }
    };
    let given = OrbaxArrays {
        specs: arrays.iter().map(spec).collect(),
        leaves: vec![OrbaxLeaf::default(); arrays.len()],
        layouts: vec![Layout { grid: Default::default(), holders: vec![0], sharding: None }],
        process: 0,
        processes: 1,
    };
    let tree = Tree::dict(arrays.iter().enumerate().map(|(i, (name, _))| (*name, Tree::Array(i))));
    let tree = Some(OrbaxTree {
        tree,
        version: Version::V3,
        compressed: true,
        file_bytes: None,
        has_array_metadata: true,
        metadata: "null".into(),
    });
    let items = vec![
        OrbaxItem { name: "state".into(), tree, ..OrbaxItem::default() },
        OrbaxItem { name: "own".into(), has_handler: true, ..OrbaxItem::default() },
    ];
    let handlers = r#"{"state": "PyTreeHandler", "own": "Own"}"#.into();
    let fields = StepFields { handlers, metadata: "{}".into(), metrics: "{}".into() };
    let location = Location::new("/unused", &Vec::new())?;
    let (session, feed) = OrbaxSession::new((location, placement), items, given, fields)?;
    feed.push(arrays.iter().enumerate().map(|(spec, (_, bytes))| Piece {
        spec,
        view: View::contiguous(Region::whole(&[bytes.len()]), DType::UInt8),
        bytes: Arc::new(bytes.clone()),
        charge: 0,
    }))?;
    drop(feed);
    let monitor = Arc::default();
    let steps = || {
        session.begin(if force { Replace::Everything } else { Replace::Nothing })?;
        let (report, _) = session.write(Budget::new(None)?, &monitor)?;
        session.make_way()?;
        let file = session.folder("own").local_path("file").unwrap();
        let written = fs::write(&file, &arrays[arrays.len() - 1].1);
        written
            .map_err(|source| Error::Storage { context: "the handler failed".into(), source })?;
        session.commit(&[report], &monitor).map(drop)
    };
    steps().inspect_err(|_| session.abort())
}
