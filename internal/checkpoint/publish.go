package checkpoint

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/home"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle"
)

// copySize is the piece in which headers and renamed blocks are copied.
const copySize = 1 << 20

// hidden is home.Hidden: the file of a generation.
type hidden struct {
	*storage
	name, final string
	file        *shuffle.Handle
}

func (h *hidden) Name() string { return h.name }
func (h *hidden) Path() string { return filepath.Join(h.Backing.Path(), h.name) }

func (h *hidden) Keep() {
	_ = h.file.Release() // an error would stick to the file, whose loss the home reports
}

func (h *hidden) Discard() error { return errors.Join(h.Node.Unlink(h.name), h.file.Release()) }

func (h *hidden) Publish(dump home.Dump) error {
	err := errors.Join(h.publish(dump), h.file.Release())
	h.published.Add(1)
	if err == nil {
		err = h.removeReplaced(dump.Replaced)
	}
	if err == nil {
		return nil
	}
	if _, gone := h.Backing.Stat(h.name); errors.Is(gone, fs.ErrNotExist) {
		return fmt.Errorf("%w: %w", home.ErrMoved, err)
	}
	return err
}

func (h *hidden) publish(dump home.Dump) error {
	if h.array.DraftSize() > h.array.FileSize() {
		if err := h.array.CompareCopies(sparse(h.file)); err != nil {
			return err
		}
		if err := h.file.Truncate(h.array.FileSize()); err != nil {
			return err
		}
	}
	if err := h.writeHeader(dump.Header); err != nil {
		return err
	}
	if err := h.file.Sync(); err != nil {
		return err
	}
	d := h.array.Description(dump.Sums, dump.Prefixes, dump.Digits)
	if dump.Unsummed {
		h.Log.Info().Str("file", h.final).Msg("reading the checkpoint back for its checksum, since a block was cut short or had several writers of the same bytes")
		sums, err := description.SumParts(readerAt{h.file}, d)
		if err != nil {
			return err
		}
		d.SetSums(sums)
	}
	return description.Publish(h.Backing, h.name, h.final, d, func(from, to string) error { return h.Node.Rename(from, to, 0) })
}

// writeHeader stores the rule's own header or the generation's, or else copies what the file being replaced has
// before its payload. What that lacks stays zero.
func (h *hidden) writeHeader(header []byte) error {
	offset := h.array.Offset
	if offset == 0 {
		header = h.array.Header()
	}
	if len(header) > 0 {
		return h.file.Write(layout.Identity, 0, header)
	}
	if offset == 0 {
		return nil
	}
	return ifPresent(h.withFile(h.final, unix.O_RDONLY, func(old *shuffle.Handle) error {
		size, err := old.Size()
		if err != nil {
			return err
		}
		return copyAll(readerAt{old}, min(size, offset), func(p []byte, off int64) error { return h.file.Write(layout.Identity, off, p) })
	}))
}

// removeReplaced deletes the real files whose names the application has written over.
func (h *hidden) removeReplaced(files []home.RealFile) error {
	files = slices.Compact(files) // all blocks of a shared file have the same
	return inParallel(len(files), func(i int) error {
		st, err := h.Backing.Stat(files[i].Path)
		if err == nil && st.Ino == files[i].Ino {
			err = h.Node.Unlink(files[i].Path)
		}
		return ifPresent(err)
	})
}

// readerAt is short with a nil error at the end of the file.
type readerAt struct{ file *shuffle.Handle }

func (r readerAt) ReadAt(p []byte, off int64) (int, error) {
	return r.file.Read(layout.Identity, off, p)
}
