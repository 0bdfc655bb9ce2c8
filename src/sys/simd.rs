//! Classifies 64 bytes at a time with AVX2 instructions, for the detector's prefilter.
//!
//! For each byte it tells which classes the byte is in, such as digits, and whether one of a few short words starts
//! there.

/// Up to eight sets of bytes, kept as one table for a byte's low four bits and one for its high four bits. A byte is in
/// set `n` if both of its entries have bit `n`. So a set also holds every byte that has the low half of one member and
/// the high half of another.
#[derive(Clone, Copy, Default)]
pub(crate) struct ByteSets {
    low: [u8; 16],
    high: [u8; 16],
}

impl ByteSets {
    pub fn insert(&mut self, set: usize, byte: u8) {
        self.low[usize::from(byte & 15)] |= 1 << set;
        self.high[usize::from(byte >> 4)] |= 1 << set;
    }
}

/// The classes of bytes and the words to look for.
#[derive(Clone, Default)]
pub(crate) struct Query {
    pub classes: ByteSets,
    /// Up to eight words of four bytes. Word `n` matches where each of four bytes in a row is in set `n` of the entry
    /// for its position.
    pub words: [ByteSets; 4],
}

/// The 64 bytes that are classified, and the three more that a word which starts at the last of them takes up.
pub(crate) type Window = [u8; 67];

/// The result for one window, as masks with one bit for each of its 64 bytes.
#[derive(Clone, Copy)]
pub(crate) struct Masks<const N: usize> {
    /// For each selector, the bytes that are in one of the sets which that selector has a bit for.
    pub classes: [u64; N],
    /// The bytes at which one of the words starts.
    pub words: u64,
}

/// A value of this type exists only if the processor has the instructions that `classify` needs.
#[derive(Clone, Copy)]
pub(crate) struct Simd(());

impl Simd {
    pub fn detect() -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi2") {
            return Some(Self(()));
        }
        None
    }

    /// Calls `each` with the masks of the window at every multiple of `step` in `text`, padded with zeros.
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    pub fn classify<const N: usize>(
        self,
        query: &Query,
        selectors: [u8; N],
        text: &[u8],
        step: usize,
        each: impl FnMut(usize, Masks<N>),
    ) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: `self` exists only where `detect` has found the features that the function is compiled for.
        unsafe {
            avx2::classify(query, selectors, text, step, each);
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::{
        __m256i, _mm256_and_si256, _mm256_cmpeq_epi8, _mm256_loadu_si256, _mm256_movemask_epi8, _mm256_set1_epi8,
        _mm256_setzero_si256, _mm256_shuffle_epi8, _mm256_srli_epi16,
    };

    use super::{ByteSets, Masks, Query, Window};

    #[inline]
    #[target_feature(enable = "avx2")]
    fn load(bytes: &[u8]) -> __m256i {
        // SAFETY: the slice holds the 32 bytes that are read, and the load needs no alignment.
        unsafe { _mm256_loadu_si256(bytes[..32].as_ptr().cast()) }
    }

    /// Loads each table twice, because each half of a register is looked up in its own half of the table.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn tables(sets: &ByteSets) -> [__m256i; 2] {
        [load([sets.low; 2].as_flattened()), load([sets.high; 2].as_flattened())]
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn look_up([low, high]: [__m256i; 2], bytes: &[u8]) -> __m256i {
        let (bytes, half) = (load(bytes), _mm256_set1_epi8(15));
        let high = _mm256_shuffle_epi8(high, _mm256_and_si256(_mm256_srli_epi16::<4>(bytes), half));
        _mm256_and_si256(_mm256_shuffle_epi8(low, _mm256_and_si256(bytes, half)), high)
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn zeros(bytes: __m256i) -> u64 {
        u64::from(_mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, _mm256_setzero_si256())) as u32)
    }

    #[target_feature(enable = "avx2,bmi2")]
    pub(super) fn classify<const N: usize>(
        query: &Query,
        selectors: [u8; N],
        text: &[u8],
        step: usize,
        mut each: impl FnMut(usize, Masks<N>),
    ) {
        let [a, b, c, d] = &query.words;
        let (classes, words) = (tables(&query.classes), [tables(a), tables(b), tables(c), tables(d)]);
        let mut padded: Window;
        for index in 0..text.len().div_ceil(step) {
            let rest = &text[index * step..];
            let window = match rest.first_chunk() {
                Some(window) => window,
                None => {
                    padded = [0; _];
                    padded[..rest.len()].copy_from_slice(rest);
                    &padded
                }
            };
            let mut masks = Masks { classes: [u64::MAX; N], words: u64::MAX };
            for half in [0, 32] {
                let sets = look_up(classes, &window[half..]);
                for (mask, selector) in masks.classes.iter_mut().zip(selectors) {
                    *mask ^= zeros(_mm256_and_si256(sets, _mm256_set1_epi8(selector as i8))) << half;
                }
                let mut started = _mm256_set1_epi8(-1);
                for (offset, sets) in words.into_iter().enumerate() {
                    started = _mm256_and_si256(started, look_up(sets, &window[half + offset..]));
                }
                masks.words ^= zeros(started) << half;
            }
            each(index, masks);
        }
    }
}
