package checkpoint

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle"
)

// copySize is the piece in which headers and renamed blocks are copied.
const copySize = 1 << 20

// seal starts to publish a generation whose blocks are all complete, after any older one. Ranks may go
// on to the next meanwhile. The home's finish waits for it.
func (c *checkpoint) seal(g *generation) {
	var before *generation
	for _, older := range c.generations[:slices.Index(c.generations, g)] {
		if older.sealed() {
			before = older
		}
	}
	g.published = make(chan struct{})
	go func() {
		if before != nil {
			<-before.published
		}
		g.err = errors.Join(c.publish(g), g.file.Release())
		c := c.lock(c.key)
		defer c.unlock()
		defer close(g.published)
		c.generations = slices.DeleteFunc(c.generations, func(o *generation) bool { return o == g })
		c.replaced()
		if g.err == nil {
			c.showNames()
			c.Log.Debug().Str("file", c.key.File).Msg("published")
		} else if _, err := c.Backing.Stat(g.hidden); errors.Is(err, fs.ErrNotExist) {
			c.Node.Report(c.key.File, fmt.Errorf("publishing the checkpoint did not finish; run lexfs check on it: %s", g.err.Error()))
		} else {
			c.report(g, g.err)
		}
	}()
}

// showNames forgets the deletions that were meant for the file just replaced.
func (c *checkpoint) showNames() {
	for rank := range c.unlinked {
		if _, b := c.newest(rank); b != nil && b.absent {
			c.unlinked[rank] = false
		} else {
			delete(c.unlinked, rank)
		}
	}
}

func (c *checkpoint) publish(g *generation) error {
	var (
		sum      description.Checksum
		unsummed bool
		prefixes [][]byte
	)
	for rank := range c.array.Ranks() {
		b := g.blocks[rank]
		sum, unsummed = sum.Merge(b.sum), unsummed || b.unsummed
		if c.array.Prefix > 0 {
			prefixes = append(prefixes, b.prefix)
		}
	}
	if err := c.carryHeader(g); err != nil {
		return err
	}
	if err := g.file.Sync(); err != nil {
		return err
	}
	d := c.array.Describe(sum, prefixes, g.digits)
	if unsummed {
		c.Log.Info().Str("file", c.key.File).Msg("reading the checkpoint back for its checksum, since a block was cut short or had several writers of the same bytes")
		var err error
		if d.Checksum, err = description.SumPayload(readerAt{g.file}, d); err != nil {
			return err
		}
	}
	return description.Publish(c.Backing, g.hidden, c.key.File, d, func(from, to string) error {
		if err := c.checkHeader(); err != nil {
			return err
		}
		return c.Node.Rename(from, to, 0)
	})
}

// carryHeader copies what the file being replaced has before its payload. What it lacks stays zero.
func (c *checkpoint) carryHeader(g *generation) (err error) {
	if err := c.checkHeader(); err != nil || c.array.Offset == 0 {
		return err
	}
	old, err := c.Node.Open(c.key.File, unix.O_RDONLY, 0, shuffle.OpenOptions{})
	if err != nil {
		return ifPresent(err)
	}
	defer func() { err = errors.Join(err, old.Release()) }()
	buf := make([]byte, min(c.array.Offset, copySize))
	for off := int64(0); off < c.array.Offset; off += copySize {
		n, err := old.Read(layout.Identity, off, buf[:min(c.array.Offset-off, copySize)])
		if err != nil || n == 0 {
			return err
		}
		if err := g.file.Write(layout.Identity, off, buf[:n]); err != nil {
			return err
		}
	}
	return nil
}

func (c *checkpoint) checkHeader() error {
	if c.array.Offset == 0 {
		return nil
	}
	if err := c.awaitClosed(c.key.File); err != nil {
		return fmt.Errorf("its header cannot be carried over: %w", err)
	}
	return nil
}

// awaitClosed fails if a file is open for writing. It allows for the kernel telling of a last close only
// after the application has gone on.
func (c *MountConfig) awaitClosed(file string) error {
	for pause := time.Millisecond; ; pause *= 2 {
		open, err := c.Node.Writing(file)
		if err != nil || !open {
			return ifPresent(err)
		}
		if pause > 2*time.Second {
			return fmt.Errorf("%s is open for writing; close it first: %w", file, unix.EBUSY)
		}
		time.Sleep(pause)
	}
}

// readerAt is short with a nil error at the end of the file.
type readerAt struct{ file *shuffle.Handle }

func (r readerAt) ReadAt(p []byte, off int64) (int, error) {
	return r.file.Read(layout.Identity, off, p)
}

// ifPresent drops the error that a name does not exist.
func ifPresent(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
