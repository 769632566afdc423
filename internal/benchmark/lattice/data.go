package lattice

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
)

// word is the content of the file's k-th little-endian 64-bit word. No two words are alike.
func word(k int64) uint64 {
	x := uint64(k+1) * 0x9E3779B97F4A7C15
	return x ^ x>>29
}

// Fill puts in p the bytes that belong at offset off of the file.
func Fill(p []byte, off int64) {
	for len(p) > 0 {
		n := 8
		if off%8 == 0 && len(p) >= 8 {
			binary.LittleEndian.PutUint64(p, word(off/8))
		} else {
			p[0], n = byte(word(off/8)>>(off%8*8)), 1
		}
		p, off = p[n:], off+int64(n)
	}
}

// Check reports the first byte of p that does not belong at its offset of the file.
func Check(p []byte, off int64) error {
	var room [8 << 10]byte
	for len(p) > 0 {
		want := room[:min(len(p), len(room))]
		if Fill(want, off); !bytes.HasPrefix(p, want) {
			i := 0
			for p[i] == want[i] {
				i++
			}
			return fmt.Errorf("the byte at offset %d of the array is %#02x and should be %#02x", off+int64(i), p[i], want[i])
		}
		p, off = p[len(want):], off+int64(len(want))
	}
	return nil
}

// CheckFile checks n bytes of the global file from off.
func CheckFile(file io.ReaderAt, off, n int64) error {
	room := make([]byte, min(n, 1<<20))
	for end := off + n; off < end; off += int64(len(room)) {
		p := room[:min(int64(len(room)), end-off)]
		if got, err := file.ReadAt(p, off); got < len(p) {
			return fmt.Errorf("reading at offset %d: %w", off+int64(got), err)
		}
		if err := Check(p, off); err != nil {
			return err
		}
	}
	return nil
}
