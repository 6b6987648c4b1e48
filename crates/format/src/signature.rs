//! Recognises a file by its first bytes and its name, to choose its reader or to name it in an error.

use crate::flax::Document;
use crate::numpy::MAGIC;
use crate::safetensors::Header;

/// The kind of file that a file's start announces. Shardkeep reads NumPy's, Equinox's and
/// PyTorch's, each as a file alone. It only names the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signature {
    Hdf5,
    Npy,
    /// `.npy` files back to back.
    Equinox,
    Npz,
    /// What `torch.save` writes.
    PyTorch,
    /// The same, up to PyTorch 0.1.
    PyTorchTar,
    PyTorchDistributed,
    Keras,
    Pickle,
    Gguf,
    Onnx,
    TensorFlow,
    TfLite,
    Zip,
    Tar,
    /// A file that the named program has compressed.
    Compressed(&'static str),
}

impl Signature {
    /// The format of the file called `name`, whose first 32 bytes or fewer are `start`. The bytes
    /// decide. The name tells formats apart that start alike, or that have no signature.
    pub fn of(name: &str, start: &[u8]) -> Option<Self> {
        let ends_in = |suffixes: &[&str]| suffixes.iter().any(|suffix| name.ends_with(suffix));
        let has_torchs_name = ends_in(&[".pt", ".pth", ".bin", ".ckpt"]);
        let has_torchs_magic = start.windows(4).any(|word| word == b"\x8a\x0a\x6c\xfc");
        Some(match start {
            // Its first bytes are a length, which can spell any short signature.
            _ if Header::is_announced_by(start) => return None,
            _ if Document::starts_as_state_dict(start) => return None,
            [0x89, b'H', b'D', b'F', ..] => Self::Hdf5,
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] if ends_in(&[".eqx"]) => Self::Equinox,
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => Self::Npy,
            [b'G', b'G', b'U', b'F', ..] => Self::Gguf,
            [_, _, _, _, b'T', b'F', b'L', b'3', ..] => Self::TfLite,
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] if ends_in(&[".npz"]) => Self::Npz,
            [b'P', b'K', 3, 4, ..] if ends_in(&[".keras"]) => Self::Keras,
            [b'P', b'K', 3, 4, ..] if ends_in(&[".distcp"]) => Self::PyTorchDistributed,
            [b'P', b'K', 3, 4, ..] if has_torchs_name => Self::PyTorch,
            // PyTorch's zip writer gives its members no version and no time.
            [b'P', b'K', 3, 4, 0, 0, 8, 8, 0, 0, 0, 0, 0, 0, ..] => Self::PyTorch,
            [b'P', b'K', 3, 4, ..] => Self::Zip,
            // A protocol, and then an opcode, of which none is below `(`.
            [0x80, 2..=5, b'('..=0xff, ..] if has_torchs_magic => Self::PyTorch,
            [0x80, 2..=5, b'('..=0xff, ..] => Self::Pickle,
            [0x1f, 0x8b, 8, ..] => Self::Compressed("gzip"),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Self::Compressed("zstd"),
            [0xfd, b'7', b'z', b'X', b'Z', ..] => Self::Compressed("xz"),
            [b'B', b'Z', b'h', b'1'..=b'9', ..] => Self::Compressed("bzip2"),
            _ if has_torchs_name && start.starts_with(b"././@PaxHeader") => Self::PyTorchTar,
            // A copy that was cut short within its signature.
            _ if ends_in(&[".npy"]) && MAGIC.starts_with(start) => Self::Npy,
            _ if ends_in(&[".npz"]) && b"PK\x03\x04".starts_with(start) => Self::Npz,
            _ if ends_in(&[".pkl", ".pickle", ".joblib"]) => Self::Pickle,
            _ if ends_in(&[".h5", ".hdf5"]) => Self::Hdf5,
            _ if ends_in(&[".eqx"]) => Self::Equinox,
            _ if ends_in(&[".onnx"]) => Self::Onnx,
            _ if ends_in(&[".tar"]) => Self::Tar,
            _ if ends_in(&["saved_model.pb"]) || name.contains(".data-00000-of-") => {
                Self::TensorFlow
            }
            _ => return None,
        })
    }

    /// Whether it only wraps other files, which are as likely to be logs as weights.
    pub fn is_archive(self) -> bool {
        matches!(self, Self::Zip | Self::Tar | Self::Compressed(_))
    }

    /// Whether such a file is read if it is passed itself.
    pub fn is_read_alone(self) -> bool {
        matches!(self, Self::Npy | Self::Npz | Self::Equinox | Self::PyTorch)
    }

    /// What to do with such a file, as a sentence.
    pub fn advice(self) -> &'static str {
        match self {
            Self::Pickle => "It reads only the pickles of torch.save: export this as safetensors.",
            _ if self.is_archive() => "Unpack it first.",
            _ => "Load it with the library that wrote it, and save or export it from there.",
        }
    }
}

/// Completes "The file is ...".
impl std::fmt::Display for Signature {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Hdf5 => "an HDF5 file",
            Self::Npy => "a NumPy .npy file",
            Self::Equinox => "an Equinox file of NumPy arrays",
            Self::Npz => "a NumPy .npz file (a zip archive)",
            Self::PyTorch => "a PyTorch file",
            Self::PyTorchTar => "a PyTorch file in the tar layout of its first releases",
            Self::PyTorchDistributed => "a part of a distributed checkpoint of PyTorch",
            Self::Keras => "a Keras file (a zip archive)",
            Self::Pickle => "a pickle",
            Self::Gguf => "a GGUF file",
            Self::Onnx => "an ONNX model",
            Self::TensorFlow => "a part of a TensorFlow checkpoint",
            Self::TfLite => "a TensorFlow Lite model",
            Self::Zip => "a zip archive",
            Self::Tar => "a tar archive",
            Self::Compressed(program) => return write!(f, "a {program} file"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_header_length_that_spells_a_signature_is_still_safetensors() {
        for length in [b"\x80\x02\x28\0", b"\x1f\x8b\x08\0", b"PK\x03\x04"] {
            let start = [length, &b"\0\0\0\0{\"w\":"[..]].concat();
            assert_eq!(Signature::of("weights", &start), None);
            assert!(Signature::of("weights", length).is_some());
        }
    }
}
