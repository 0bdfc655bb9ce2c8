//! Reads gzip, zstd, xz and bzip2. A file may hold several streams one after another, and all of them are read.

use std::io::{self, BufRead, Read};

use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use super::limits::MAX_WINDOW;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Codec {
    Gzip,
    Zstd,
    Xz,
    Bzip2,
}

impl Codec {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
            Self::Xz => "xz",
            Self::Bzip2 => "bzip2",
        }
    }

    pub(super) fn decoder<'a>(self, input: impl BufRead + 'a) -> Box<dyn Read + 'a> {
        match self {
            Self::Gzip => Box::new(Streams { rest: Some(input), current: None::<flate2::bufread::GzDecoder<_>> }),
            Self::Zstd => Box::new(Streams { rest: Some(input), current: None::<Zstd<_>> }),
            Self::Xz => Box::new(lzma_rust2::XzReader::new_mem_limit(input, true, (MAX_WINDOW >> 10) as u32)),
            Self::Bzip2 => Box::new(Streams { rest: Some(input), current: None::<bzip2::bufread::BzDecoder<_>> }),
        }
    }
}

/// A decoder of one stream, which gives its input back afterwards.
trait Stream<R>: Read + Sized {
    fn begin(input: R) -> io::Result<Self>;
    fn end(self) -> R;
}

impl<R: BufRead> Stream<R> for flate2::bufread::GzDecoder<R> {
    fn begin(input: R) -> io::Result<Self> {
        Ok(Self::new(input))
    }

    fn end(self) -> R {
        self.into_inner()
    }
}

impl<R: BufRead> Stream<R> for bzip2::bufread::BzDecoder<R> {
    fn begin(input: R) -> io::Result<Self> {
        Ok(Self::new(input))
    }

    fn end(self) -> R {
        self.into_inner()
    }
}

struct Zstd<R> {
    input: R,
    /// It is `None` for a frame that decoders skip.
    frame: Option<FrameDecoder>,
}

impl<R: BufRead> Stream<R> for Zstd<R> {
    fn begin(mut input: R) -> io::Result<Self> {
        let mut frame = FrameDecoder::new();
        frame.set_max_window_size(MAX_WINDOW);
        match frame.init(&mut input) {
            Ok(()) => Ok(Self { input, frame: Some(frame) }),
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame { length, .. })) => {
                io::copy(&mut input.by_ref().take(length.into()), &mut io::sink())?;
                Ok(Self { input, frame: None })
            }
            Err(cause) => Err(io::Error::other(cause)),
        }
    }

    fn end(self) -> R {
        self.input
    }
}

impl<R: Read> Read for Zstd<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(frame) = &mut self.frame else { return Ok(0) };
        while frame.can_collect() == 0 && !frame.is_finished() {
            frame.decode_blocks(&mut self.input, BlockDecodingStrategy::UptoBlocks(1)).map_err(io::Error::other)?;
        }
        frame.read(buffer)
    }
}

/// Decodes stream after stream. Zeros between and after them are skipped, since tar pads its output with them.
struct Streams<R, S> {
    rest: Option<R>,
    current: Option<S>,
}

impl<R: BufRead, S: Stream<R>> Read for Streams<R, S> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if let Some(stream) = &mut self.current {
                match stream.read(buffer)? {
                    0 if !buffer.is_empty() => self.rest = self.current.take().map(S::end),
                    count => return Ok(count),
                }
            }
            let Some(mut rest) = self.rest.take() else { return Ok(0) };
            while let zeros @ 1.. = rest.fill_buf()?.iter().take_while(|&&byte| byte == 0).count() {
                rest.consume(zeros);
            }
            if !rest.fill_buf()?.is_empty() {
                self.current = Some(S::begin(rest)?);
            }
        }
    }
}
