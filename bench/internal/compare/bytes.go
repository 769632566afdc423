package compare

import (
	"bytes"
	"cmp"
	"context"
	"io"
	"os"
)

const chunk = 1 << 20

// The kinds of byte.
const (
	plain = iota
	ghost
	ignored
)

// bytes compares the first size bytes of a file, which is a block file unless block is nil.
func (c *comparison) bytes(ctx context.Context, name string, got io.ReaderAt, size int64, block *blockFile) error {
	want, err := os.Open(c.path(name))
	if err != nil {
		return err
	}
	defer want.Close()
	found := [...]Difference{plain: {Path: name}, ghost: {Path: name, Ghosts: true}}
	compared := int64(0)
	for off := int64(0); off < size; off += chunk {
		n := min(chunk, size-off)
		a, b, kinds := c.a[:n], c.b[:n], c.kinds[:n]
		if err := cmp.Or(ctx.Err(), readAll(want, a, off), readAll(got, b, off)); err != nil {
			return err
		}
		if clear(kinds); block != nil {
			if err := block.markGhosts(kinds, off); err != nil {
				return err
			}
		}
		markIgnored(c.Ignores, name, kinds, off)
		if compared += int64(bytes.Count(kinds, []byte{plain})); !c.IgnoreGhosts {
			compared += int64(bytes.Count(kinds, []byte{ghost}))
		}
		if bytes.Equal(a, b) {
			continue
		}
		for i, kind := range kinds {
			if a[i] != b[i] && kind != ignored {
				found[kind].add(Range{off + int64(i), 1})
			}
		}
	}
	if c.Bytes += compared; compared > 0 || size == 0 {
		c.Files++
	}
	for _, d := range found {
		if d.Length > 0 {
			c.Differences = append(c.Differences, d.described())
		}
	}
	return nil
}

func mark(kinds []byte, kind byte) {
	for i := range kinds {
		kinds[i] = kind
	}
}

func readAll(r io.ReaderAt, p []byte, off int64) error {
	if n, err := r.ReadAt(p, off); n < len(p) {
		return cmp.Or(err, io.ErrUnexpectedEOF)
	}
	return nil
}
