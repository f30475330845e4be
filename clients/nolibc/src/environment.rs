//! A program's environment as the kernel lays it out: pointers to strings, a null pointer, and then
//! the auxiliary vector, which some programs find by walking past that null pointer.

use crate::sys;
use core::ffi::{CStr, c_char};

/// A null-terminated array of `NAME=VALUE` strings.
#[derive(Clone, Copy)]
pub struct Environment(*mut *const c_char);

impl Environment {
    /// # Safety
    /// `array` must be null or such an array, and outlive every use of the result.
    pub unsafe fn new(array: *mut *const c_char) -> Self {
        Self(array)
    }

    pub fn as_ptr(self) -> *mut *const c_char {
        self.0
    }

    pub fn entries(self) -> impl Iterator<Item = &'static CStr> + Clone {
        // SAFETY: `new` was promised a terminated array of strings.
        (0..).map_while(move |index| unsafe {
            let entry = if self.0.is_null() { return None } else { *self.0.add(index) };
            (!entry.is_null()).then(|| CStr::from_ptr(entry))
        })
    }

    /// The last value of a variable, which is the one that the dynamic loader heeds.
    pub fn get(self, name: &[u8]) -> Option<&'static [u8]> {
        self.entries()
            .filter_map(|entry| entry.to_bytes().strip_prefix(name)?.strip_prefix(b"="))
            .last()
    }

    /// # Safety
    /// An auxiliary vector must follow the array.
    pub unsafe fn auxiliary_vector(self) -> &'static [[usize; 2]] {
        // SAFETY: the vector ends with a pair whose tag is zero.
        unsafe {
            let start = self.0.add(self.entries().count() + 1).cast::<[usize; 2]>();
            let pairs = (0..).take_while(|&index| (*start.add(index))[0] != 0).count();
            core::slice::from_raw_parts(start, pairs + 1)
        }
    }

    /// A new environment of these entries, each given in parts, followed by `auxiliary`.
    pub fn build<'a, const PARTS: usize>(
        entries: impl Iterator<Item = [&'a [u8]; PARTS]> + Clone,
        auxiliary: &[[usize; 2]],
    ) -> Option<Self> {
        let count = entries.clone().count();
        let table = (count + 1) * 8 + size_of_val(auxiliary);
        let memory = sys::allocate(
            table + count + entries.clone().flatten().map(<[u8]>::len).sum::<usize>(),
        )?;
        let (table, mut strings) = memory.split_at_mut(table);
        let pointers = entries.map(|parts| {
            let start = strings.as_ptr() as usize;
            for part in parts.into_iter().chain([&b"\0"[..]]) {
                strings.split_off_mut(..part.len()).expect("it was measured").copy_from_slice(part);
            }
            start
        });
        let words = pointers.chain([0]).chain(auxiliary.as_flattened().iter().copied());
        for (slot, word) in table.as_chunks_mut().0.iter_mut().zip(words) {
            *slot = word.to_ne_bytes();
        }
        Some(Self(table.as_mut_ptr().cast()))
    }
}
