package checkpoint

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"path"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/home"
	"github.com/lexfs/lexfs/internal/checkpoint/partial"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle"
)

// Rename is renameat2(2) for any two names. To or from a block it copies the bytes, makes the copy durable,
// and only then removes the source.
func (m *Mount) Rename(from, to string, flags uint, thread uint32) error {
	for _, path := range []string{from, to} {
		// Publishing moves a file and its description in two steps, as this does.
		if name, ok := m.finalOf(path); ok {
			if err := m.tell(methodMoveFile, name.File); err != nil {
				return m.explain(path, err)
			}
		}
	}
	var found home.LookReply
	st, real, err := m.real(from)
	if err == nil && m.IsBlock(from) {
		_, found, real, err = m.identify(from)
	}
	switch v := m.mvOf(thread); {
	case err != nil:
		return err
	case real && (!regular(st) || !m.IsBlock(to)):
		return m.renameReal(from, to, st, flags, v)
	case !real && m.goesWithFile(v, from, to, found):
		return nil
	case !real && !found.Exists:
		return unix.ENOENT
	case flags&^unix.RENAME_NOREPLACE != 0:
		return unix.EINVAL
	}
	if st, err := m.Stat(to); err == nil && flags != 0 {
		return unix.EEXIST
	} else if err == nil && st.Mode&unix.S_IFMT == unix.S_IFDIR {
		return unix.EISDIR
	}
	source, _ := m.config.Rules.Match(from)
	if target, ok := m.config.Rules.Match(to); ok && !real && m.target(source) == m.target(target) {
		return nil
	}
	if err = m.copy(from, to, real, found, thread); err == nil && real {
		err = m.config.Node.Unlink(from)
	} else if err == nil {
		err = m.unlink(from)
	}
	if err != nil {
		err = m.explain(from, fmt.Errorf("cannot rename it to %s: %w", to, err))
	}
	return err
}

// Link is link(2) for any two names. A block is not a file that two names could share, so it is copied.
func (m *Mount) Link(from, to string, thread uint32) error {
	if !m.IsBlock(from) {
		return m.config.Node.Link(from, to)
	}
	_, found, real, err := m.identify(from)
	switch {
	case err != nil:
		return err
	case real:
		return m.config.Node.Link(from, to)
	case !found.Exists:
		return unix.ENOENT
	}
	if err = m.copy(from, to, false, found, thread); err != nil {
		err = m.explain(from, fmt.Errorf("cannot link it to %s: %w", to, err))
	}
	return err
}

// renameReal renames within the backing directory. A file that is replaced loses its description first,
// and a checkpoint's follows it, unless the same mv is going to move that.
func (m *Mount) renameReal(from, to string, st unix.Stat_t, flags uint, v *mv) error {
	c := m.config
	if st.Mode&unix.S_IFMT == unix.S_IFDIR {
		if err := tellHomes(m, methodMoveDir, from); err != nil {
			return m.explain(from, err)
		}
		return c.Node.Rename(from, to, flags)
	}
	old, replacing, err := m.real(to)
	if err != nil {
		return err
	}
	if replacing && (flags&unix.RENAME_NOREPLACE != 0 || old.Ino == st.Ino) {
		return c.Node.Rename(from, to, flags)
	}
	if _, described := m.Described(to); replacing && described {
		// The rename is refused if the file has an error, and the old one should then stay described.
		if regular(st) {
			err = c.Node.SyncPath(from)
		}
		if err == nil {
			err = m.Removed(to)
		}
		if err != nil {
			return err
		}
	}
	if flags&unix.RENAME_EXCHANGE != 0 {
		if err := m.Removed(from); err != nil {
			return err
		}
	}
	if err := c.Node.Rename(from, to, flags); err != nil {
		return err
	}
	if v != nil {
		m.mu.Lock()
		v.moved[from] = true
		m.mu.Unlock()
	}
	if !v.given(from, from+description.Suffix) || path.Base(from) != path.Base(to) {
		err = m.moveDescription(from, to)
	}
	return errors.Join(err, m.tell(methodForget, from), m.tell(methodForget, to))
}

func (m *Mount) moveDescription(from, to string) error {
	c := m.config
	if _, final := c.Rules.MatchFile(from); !final {
		return nil
	}
	if d, _ := description.Read(c.Backing, from); d == nil { // what cannot be read vouches for nothing
		return nil
	}
	if description.CheckTarget(c.Backing, to) != nil {
		return description.Remove(c.Backing, from)
	}
	return errors.Join(c.Backing.Rename(from+description.Suffix, to+description.Suffix, 0), c.Backing.SyncDir(path.Dir(to)))
}

// copy makes a durable copy. The source is a real file, or else the block that was found.
func (m *Mount) copy(from, to string, real bool, found home.LookReply, thread uint32) error {
	source, _ := m.config.Rules.Match(from)
	target, toBlock := m.config.Rules.Match(to)
	var in io.ReaderAt
	if real {
		if err := m.config.awaitClosed(from); err != nil {
			return err
		}
		file, err := m.config.Node.Open(from, unix.O_RDONLY, 0, shuffle.OpenOptions{})
		if err != nil {
			return err
		}
		defer file.Release() //nolint:errcheck // only read
		st, err := file.Stat()
		if err != nil {
			return err
		}
		in, found.Size, found.Mode = readerAt{file}, st.Size, st.Mode&0o777
	} else {
		if !found.Published && !found.Whole {
			return fmt.Errorf("it is not completely written: %w", unix.EBUSY)
		}
		b, err := m.Open(from, unix.O_RDONLY, 0, 0)
		if err != nil {
			return err
		}
		defer b.Release() //nolint:errcheck // only read
		in, b.reader.anyGhosts = b, source.Array == target.Array && source.Rank == target.Rank
	}
	if toBlock {
		return m.copyToBlock(in, to, target, found, thread)
	}
	return m.copyToFile(in, to, found)
}

func (m *Mount) copyToBlock(in io.ReaderAt, to string, name rules.Name, source home.LookReply, thread uint32) (err error) {
	if name.Err == nil && source.Size != name.Array.NameSize(name.Rank) {
		err = fmt.Errorf("it has %d bytes, but the rule gives that block %d: %w", source.Size, name.Array.NameSize(name.Rank), unix.EINVAL)
		m.config.Node.Report(name.File, fmt.Errorf("a file could not become %s, and keeps its own name: %w", to, err))
		return err
	}
	b, err := m.Open(to, unix.O_WRONLY|unix.O_CREAT|unix.O_TRUNC, source.Mode, thread)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, b.Release()) }()
	err = copyAll(in, source.Size, func(p []byte, off int64) error {
		_, err := b.WriteAt(p, off)
		return err
	})
	if err == nil {
		err = b.Sync()
	}
	if err == nil {
		err = b.signOff(home.Closed)
	}
	if err == nil && m.config.Background {
		// The source may be the last name of a published file, which must outlive its successor's publishing.
		_, err = askHome(m, methodAwaitFile, b.target)
	}
	return err
}

func (m *Mount) copyToFile(in io.ReaderAt, to string, source home.LookReply) error {
	c := m.config
	hidden := partial.Name(c.Job, to)
	file, err := c.Node.Open(hidden, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL, source.Mode, shuffle.OpenOptions{Name: to})
	if err != nil {
		return err
	}
	err = copyAll(in, source.Size, func(p []byte, off int64) error { return file.Write(layout.Identity, off, p) })
	if err = errors.Join(err, file.Close(), file.Release()); err == nil {
		err = m.renameReal(hidden, to, unix.Stat_t{Mode: unix.S_IFREG}, 0, nil)
	}
	if err != nil {
		return errors.Join(err, ifPresent(c.Node.Unlink(hidden)))
	}
	return c.Backing.SyncDir(path.Dir(to))
}

func copyAll(in io.ReaderAt, size int64, write func(p []byte, off int64) error) error {
	buf := make([]byte, min(size, copySize))
	for off := int64(0); off < size; off += copySize {
		p := buf[:min(size-off, copySize)]
		if n, err := in.ReadAt(p, off); n < len(p) {
			return cmp.Or(err, io.ErrUnexpectedEOF)
		}
		if err := write(p, off); err != nil {
			return err
		}
	}
	return nil
}
