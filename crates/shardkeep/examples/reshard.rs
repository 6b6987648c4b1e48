//! Saves a matrix that is cut by rows, and reads it back cut by columns.
//!
//! `cargo run --release --example reshard`

use shardkeep::{Array, Checkpoint, DType, LoadOptions, Region, SaveOptions, Tree, Value};

const SIZE: usize = 2048;

fn elements(region: &Region) -> Vec<u8> {
    let [rows, columns] = [0, 1].map(|axis| region.ranges().nth(axis).unwrap_or_default());
    let values = rows
        .flat_map(|row| columns.clone().map(move |column| ((row * SIZE + column) as f32).sin()));
    values.flat_map(f32::to_le_bytes).collect()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("final");
    let quarter = |i: usize| i * SIZE / 4..(i + 1) * SIZE / 4;

    let shards = (0..4).map(|i| elements(&Region::new([quarter(i), 0..SIZE])));
    let weights = Array::sharded(DType::Float32, &[SIZE, SIZE], &[4], shards)?;
    let tree = Tree::dict([("w", Tree::Array(weights)), ("step", Tree::Value(Value::Int(100)))]);
    let report = shardkeep::save(&path, &tree, &SaveOptions::default())?;
    println!("saved {} bytes of arrays in {} bytes of files", report.nbytes, report.stored_bytes);

    let checkpoint = Checkpoint::open(&path)?;
    checkpoint.verify()?;
    let leaf = &checkpoint.leaves()[0];
    let wanted: Vec<_> = (0..4).map(|i| (leaf, Region::new([0..SIZE, quarter(i)]))).collect();
    for ((_, region), array) in
        wanted.iter().zip(checkpoint.read(&wanted, &LoadOptions::default())?)
    {
        assert!(array.bytes() == Some(&elements(region)));
        println!("{} {region} is as it was saved", leaf.name);
    }
    Ok(())
}
