#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    shardkeep_fuzz::parsers::run(input);
});
