//! A process that has run out of file descriptors. The limit is the whole process's, so this is a
//! program of its own.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use shardkeep::engine::format::orbax::encode::StepFields;
use shardkeep::engine::{
    Location, OrbaxArrays, OrbaxItem, OrbaxSession, Placement, Replace, clean_orbax_run,
};

#[test]
fn an_orbax_save_that_aborts_without_descriptors_leaves_a_folder_that_can_be_cleaned() {
    let scratch = tempfile::tempdir().unwrap();
    let run = Location::new(scratch.path(), &Vec::new()).unwrap();
    let step = run.join("1");
    let placement = Placement::of(&step).unwrap();
    let arrays =
        OrbaxArrays { specs: vec![], leaves: vec![], layouts: vec![], process: 0, processes: 1 };
    let items = vec![OrbaxItem { name: "own".into(), has_handler: true, ..OrbaxItem::default() }];
    let fields = StepFields { handlers: "{}".into(), metadata: "{}".into(), metrics: "{}".into() };
    let (session, _feed) = OrbaxSession::new((step, placement), items, arrays, fields).unwrap();
    session.begin(Replace::Nothing).unwrap();

    let usual = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(0), ..usual }).unwrap();
    session.abort();
    setrlimit(Resource::Nofile, usual).unwrap();

    let run = run.folder().unwrap();
    clean_orbax_run(&run).unwrap();
    assert_eq!(run.names().unwrap(), [""; 0]);
}
