//! Options that several subcommands take.

#[derive(clap::Args)]
pub struct Selection {
    /// Take only the leaves whose names match; `*` crosses `/`; may be repeated
    #[arg(long, value_name = "GLOB")]
    select: Vec<String>,
}

impl Selection {
    pub fn globs(&self) -> Option<&[String]> {
        (!self.select.is_empty()).then_some(&self.select)
    }
}

#[derive(clap::Args)]
pub struct Memory {
    /// The most working memory, such as 500MB or 2GiB [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    memory_limit: Option<u64>,
}

impl Memory {
    pub fn limit(&self) -> Option<usize> {
        self.memory_limit.map(|bytes| bytes as usize)
    }
}

pub fn size(text: &str) -> Result<u64, &'static str> {
    let bytes = parse_size::parse_size(text.trim()).ok().filter(|&bytes| bytes > 0);
    bytes.ok_or("it must be a positive size, such as 4096, 500MB or 2GiB")
}
