//! The Rust blocks of the README and the manual, as doctests. One with a `main` also runs.
//!
//! M1. Every page that has a Rust block is listed here.
//! M2. What a reader sees is what is compiled: no block is ignored, and none hides a line.

#![cfg(any(test, doctest))]

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {
        $(
            #[cfg(doctest)]
            #[doc = include_str!(concat!("../../../../", $path))]
            mod $name {}
        )*
        #[cfg(test)]
        const PAGES: &[&str] = &[$($path),*];
    };
}

pages! {
    readme: "README.md",
    allocators: "docs/allocators.md",
    backends: "docs/backends.md",
    budgets: "docs/budgets.md",
    buffers: "docs/buffers.md",
    collections: "docs/collections.md",
    cuda: "docs/cuda.md",
    with_cudarc: "docs/cudarc.md",
    firmware: "docs/firmware.md",
    graphs: "docs/graphs.md",
    migrating: "docs/migrating.md",
    planning: "docs/planning.md",
    recording: "docs/recording.md",
    sparse: "docs/sparse.md",
    spilling: "docs/spilling.md",
    streams: "docs/streams.md",
    swap: "docs/swap.md",
    vulkan: "docs/vulkan.md",
    waiting: "docs/waiting.md",
}

#[test]
fn every_rust_block_is_compiled_as_it_is_shown() {
    use std::{fs, path::Path};

    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../..");
    let manual = fs::read_dir(root.join("docs")).unwrap();
    let manual = manual.map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    for page in manual.chain(["README.md".into()]) {
        if !page.ends_with(".md") {
            continue;
        }
        let text = fs::read_to_string(root.join(&page)).unwrap();
        for block in text.split("```").skip(1).step_by(2) {
            let (language, code) = block.split_once('\n').unwrap_or_default();
            assert!(!language.is_empty(), "{page}: a block names no language");
            if !language.starts_with("rust") && language != "rs" {
                continue;
            }
            assert!(PAGES.contains(&&*page), "M1: {page} is not listed");
            assert!(
                ["rust", "rust,no_run"].contains(&language),
                "M2: {page} has a {language} block"
            );
            for line in code.lines().map(str::trim) {
                // A doctest is built without `--test`, which drops a test function unchecked.
                let is_unseen = line == "#" || line.starts_with("# ") || line == "#[test]";
                assert!(!is_unseen, "M2: {page} has the line {line:?}");
            }
        }
    }
}
