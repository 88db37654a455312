//! How a stack frame is written, and how much it says about who allocated.

use std::rc::Rc;

/// C++ names run to thousands of bytes.
const MAX_NAME_BYTES: usize = 160;
const MAX_PATH_BYTES: usize = 1024;

/// How much a frame tells the user, least first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Interest {
    /// Native code that unwinds, allocates or dispatches.
    Machinery,
    Native,
    /// The native function for one operation's gradient.
    Backward,
    /// Python's standard library.
    Python,
    Torch,
    /// Another installed package, or generated code.
    Library,
    /// The user's own code.
    Own,
}

#[derive(Clone)]
pub(super) struct Frame {
    pub text: Rc<str>,
    pub interest: Interest,
}

impl Frame {
    /// A `line` of 0 is unknown.
    pub fn new(name: &[u8], path: &[u8], line: u64) -> Self {
        let name = String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)]);
        let path = String::from_utf8_lossy(&path[path.len().saturating_sub(MAX_PATH_BYTES)..]);
        let parts: Vec<&str> = path.split(['/', '\\']).collect();
        let file = parts[parts.len().saturating_sub(2)..].join("/");
        let interest = match path.ends_with(".py") || path.starts_with('<') {
            true => python_interest(&parts),
            false => native_interest(&name),
        };
        // A C++ name's parameters say nothing about who allocated.
        let name = name.replace("(anonymous namespace)::", "");
        let name = name.split('(').next().unwrap_or_default();
        let text = match (file.as_str(), line) {
            ("" | "??", _) => name.to_owned(),
            (file, 0) => format!("{name} ({file})"),
            (file, line) => format!("{name} ({file}:{line})"),
        };
        let text = text.into();
        Self { text, interest }
    }
}

/// A label's `via`, from its frames, innermost first.
pub(super) fn via<'a>(frames: impl Iterator<Item = &'a Frame>) -> Rc<str> {
    let mut frames = frames.filter(|frame| frame.interest >= Interest::Library);
    let is_own = |frame: &Frame| frame.interest == Interest::Own;
    match frames.next() {
        Some(innermost) if !is_own(innermost) && frames.any(is_own) => Rc::clone(&innermost.text),
        _ => Rc::default(),
    }
}

fn python_interest(path: &[&str]) -> Interest {
    let is_torch = |part: &&str| ["torch", "torch_npu"].contains(part);
    let packages = |part: &&str| ["site-packages", "dist-packages"].contains(part);
    let is_standard = |pair: &[&str]| {
        pair[0] == "Lib" || pair[0].starts_with("lib") && pair[1].starts_with("python3")
    };
    let installed = path.iter().rposition(packages);
    match path {
        _ if path[installed.unwrap_or(0)..].iter().any(is_torch) => Interest::Torch,
        _ if installed.is_some() => Interest::Library,
        _ if path[0].starts_with("<frozen") || path.windows(2).any(is_standard) => Interest::Python,
        // The profiler cuts a path down to what is imported.
        ["contextlib.py" | "runpy.py" | "threading.py"] => Interest::Python,
        [typed] if typed.starts_with("<ipython") || *typed == "<stdin>" => Interest::Own,
        _ if path[0].starts_with('<')
            || path.iter().any(|part| part.starts_with("torchinductor_")) =>
        {
            Interest::Library
        }
        _ => Interest::Own,
    }
}

fn native_interest(name: &str) -> Interest {
    const MACHINERY: [&str; 9] = [
        "torch::unwind",
        "CapturedTraceback",
        "gather",
        "c10::",
        "at::detail::",
        "at::native::",
        "at::_ops::",
        "(anonymous namespace)",
        "at::TensorIterator",
    ];
    if name.starts_with("torch::autograd::") && name.contains("::apply(") {
        Interest::Backward
    } else if name.is_empty() || MACHINERY.iter().any(|sign| name.contains(sign)) {
        Interest::Machinery
    } else {
        Interest::Native
    }
}
