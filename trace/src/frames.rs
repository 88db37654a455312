//! How a stack frame is written, and how much it says about who allocated.

use std::sync::Arc;

/// C++ names run to thousands of bytes.
const MAX_NAME_BYTES: usize = 160;
const MAX_PATH_BYTES: usize = 1024;
/// The script that pip or conda writes to start a package's command is no longer than this.
const LAUNCHER_LINES: u64 = 12;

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
    pub text: Arc<str>,
    pub interest: Interest,
}

impl Frame {
    /// A `line` of 0 is unknown.
    pub fn new(name: &[u8], path: &[u8], line: u64) -> Self {
        let name = String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)]);
        let path = String::from_utf8_lossy(&path[path.len().saturating_sub(MAX_PATH_BYTES)..]);
        let parts: Vec<&str> = path.split(['/', '\\']).collect();
        let file = parts[parts.len().saturating_sub(2)..].join("/");
        let interest = if path.ends_with(".py") || path.starts_with('<') {
            python_interest(&parts)
        } else if !is_script(&name, parts[parts.len() - 1], line) {
            native_interest(&name)
        } else if name == "<module>" && line <= LAUNCHER_LINES {
            Interest::Library
        } else {
            python_interest(&parts)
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

    /// The profiler writes a Python function as `path(line): name`.
    pub fn of_profiled_call(call: &str) -> Self {
        let function = call.split_once("): ").and_then(|(place, name)| {
            let (path, line) = place.rsplit_once('(')?;
            Some(Self::new(
                name.as_bytes(),
                path.as_bytes(),
                line.parse().ok()?,
            ))
        });
        let built_in = without_address(call).strip_prefix("<built-in ");
        function
            .unwrap_or_else(|| Self::plain(built_in.map_or(call, |it| it.trim_end_matches('>'))))
    }

    /// An operator, an annotation or the like.
    pub fn plain(text: &str) -> Self {
        let (text, interest) = (text.into(), Interest::Machinery);
        Self { text, interest }
    }
}

/// `<built-in method add of Tensor object at 0x7f..>` would be a new name for each tensor.
pub(super) fn without_address(call: &str) -> &str {
    call.rsplit_once(" object at 0x").map_or(call, |it| it.0)
}

/// A label's `via`, from its frames, innermost first.
pub(super) fn via<'a>(frames: impl Iterator<Item = &'a Frame>) -> Arc<str> {
    let mut frames = frames.filter(|frame| frame.interest >= Interest::Library);
    let is_own = |frame: &Frame| frame.interest == Interest::Own;
    match frames.next() {
        Some(innermost) if !is_own(innermost) && frames.any(is_own) => Arc::clone(&innermost.text),
        _ => Arc::default(),
    }
}

/// Whether a frame is Python's though its file is no `.py`. C++'s own headers have no extension
/// either, but their functions have scopes or parameters, and a program's frames have no lines.
fn is_script(name: &str, file: &str, line: u64) -> bool {
    let extension = file.rsplit_once('.').map(|it| it.1);
    matches!(extension, None | Some("pyw" | "ipynb"))
        && !matches!(file, "" | "??")
        && line > 0
        && !name.contains([':', '('])
}

/// Whether a path is in Python's own library: `lib/python3.12`, or on Windows the `Lib` of an
/// installation or an environment.
fn is_standard(path: &[&str]) -> bool {
    let is_installation = |folder: &str| {
        let folder = folder.to_ascii_lowercase();
        folder.starts_with("python") || folder.contains("conda") || folder.contains("forge")
    };
    (1..path.len()).any(|end| match path[..end] {
        [.., "lib" | "lib64", version] => version.starts_with("python3"),
        [.., "envs", _, "Lib" | "lib"] if path[0].ends_with(':') => true,
        [.., folder, "Lib" | "lib"] => path[0].ends_with(':') && is_installation(folder),
        _ => false,
    })
}

fn python_interest(path: &[&str]) -> Interest {
    // The profiler cuts a path down to what is imported, so then only names tell whose it is.
    const LIBRARIES: &str = "accelerate datasets deepspeed diffusers einops flash_attn lightning \
        megatron numpy peft pytorch_lightning timm torchvision tqdm transformers triton trl vllm";
    const STANDARD: &str = "contextlib.py copy.py functools.py runpy.py threading.py";
    const TORCH_PARTS: &str = "amp autograd cuda distributed functional.py fx nn optim utils";
    let is_among = |names: &str, part: &str| names.split(' ').any(|name| name == part);
    // A user's own folder may be called `torch` too.
    let is_torch_source = |pair: &[&str]| {
        pair[0] == "torch" && (pair[1].starts_with('_') || is_among(TORCH_PARTS, pair[1]))
    };
    let packages = |part: &&str| ["site-packages", "dist-packages"].contains(part);
    let installed = path.iter().rposition(packages);
    let package = path.get(installed.map_or(0, |at| at + 1)).unwrap_or(&"");
    match path {
        _ if is_among("torch torch_npu", package) => Interest::Torch,
        _ if installed.is_some() || is_among(LIBRARIES, package) => Interest::Library,
        _ if path.windows(2).any(is_torch_source) => Interest::Torch,
        _ if path[0].starts_with("<frozen") || is_standard(path) => Interest::Python,
        [file] | [.., "Lib", file] if is_among(STANDARD, file) => Interest::Python,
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
