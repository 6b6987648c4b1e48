//! Writes the inputs that the fuzzers start from into `corpus`.

use std::fs;
use std::path::Path;

fn main() -> std::io::Result<()> {
    let golden = Path::new("../tests/data/golden");
    let folders = shardkeep_fuzz::seeds::folders(golden);
    let parsers = shardkeep_fuzz::seeds::parsers(&folders);
    for (target, seeds) in [("parsers", parsers), ("folder", folders)] {
        fs::create_dir_all(format!("corpus/{target}"))?;
        for (number, seed) in seeds.iter().enumerate() {
            fs::write(format!("corpus/{target}/seed-{number}"), seed)?;
        }
    }
    Ok(())
}
