package previous

import (
	"errors"
	"io"
	"os"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint/description"
	"github.com/lexfs/lexfs/internal/checkpoint/partial"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
)

// This file is the keeping itself. At every step NAME or NAME.prev durably holds the latest whole file.

var errChanged = errors.New("the file changed while it was copied")

func ifPresent(err error) error {
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	return err
}

func (h *home) keepFile(n *name, r keepRequest) error {
	file, prev := r.Path, r.Path+rules.PreviousSuffix
	st, whole, inUse, err := h.judge(r)
	if err != nil || !whole {
		return ifPresent(err)
	}
	old, err := h.Node.Stat(prev)
	if err = ifPresent(err); err != nil || 2*st.Size < old.Size {
		return err
	}
	// Size and time alone would not do, since Lustre's times are whole seconds.
	if n.copied == st.Ino && n.filled == 0 && old.Ino != st.Ino && old.Size == st.Size && old.Mtim == st.Mtim {
		return nil // it was copied for another rank, which is about to empty it
	}
	// A crash, or a removal that failed, may have left the file with both names.
	linked, names := old.Ino == st.Ino, 1
	if linked {
		names++
	}
	// Another name or an open descriptor must see the file emptied, and only its owner can make its like.
	moves := !inUse && r.Action != EmptyOpen && int(st.Nlink) == names && int(st.Uid) == os.Geteuid()
	if !moves || !linked {
		err = h.replace(prev, func(hidden string) error {
			if moves = moves && h.Backing.Link(file, hidden) == nil; moves {
				return description.Remove(h.Backing, prev)
			}
			err := h.copyFile(file, hidden, st)
			if now, statErr := h.Node.Stat(file); ifPresent(statErr) != nil {
				return statErr
			} else if now.Ino != st.Ino || now.Size != st.Size || now.Mtim != st.Mtim {
				return errChanged
			} else if err != nil {
				return err
			}
			return description.Remove(h.Backing, prev)
		})
	}
	if errors.Is(err, errChanged) {
		return nil
	}
	if err == nil && !moves {
		n.copied = st.Ino
	}
	if d, _ := description.Read(h.Backing, file); err == nil && d != nil && d.Size() == st.Size {
		_ = h.Backing.Link(file+description.Suffix, prev+description.Suffix) // without it the copy is merely unverified
	}
	if err != nil || !moves || r.Action != Empty {
		return err
	}
	if err := description.Remove(h.Backing, file); err != nil {
		return err
	}
	n.kept = st.Ino
	return h.replace(file, func(hidden string) error { return h.create(hidden, file, st, nil) })
}

// separate gives the kept copy an inode of its own, if it has the one that is about to be written. It does after
// a crash or a removal that failed, and when the open raced with a removal.
func (h *home) separate(prev string, ino uint64) error {
	st, err := h.Backing.Stat(prev)
	if err != nil || st.Ino != ino {
		return ifPresent(err)
	}
	return h.replace(prev, func(hidden string) error { return h.copyFile(prev, hidden, st) })
}

// judge reports whether a file is whole, and if so makes it durable. It also reports whether a descriptor
// would notice if the file left its name.
func (h *home) judge(r keepRequest) (st unix.Stat_t, whole, inUse bool, err error) {
	if st, err = h.Node.Stat(r.Path); err != nil || st.Mode&unix.S_IFMT != unix.S_IFREG || st.Size == 0 {
		return st, false, false, err
	}
	// The kernel reports the last close late, and does not say which close that is. It is worth waiting for
	// about as long as a copy would take, at a byte for each nanosecond.
	patience := min(100*time.Millisecond+time.Duration(st.Size), time.Second)
	for began := time.Now(); ; time.Sleep(time.Millisecond + time.Since(began)/2) {
		c, err := h.Node.Condition(st.Ino)
		// A code that keeps the file open from one dump to the next never closes it.
		if err != nil || !c.Whole && (!c.Synced || r.Action != EmptyOpen) {
			return st, false, false, err
		}
		inUse = c.Opens.Writers > 0 || c.Opens.All > 0 && r.Action != Remove
		if !inUse || r.Action == EmptyOpen || time.Since(began) > patience {
			break
		}
	}
	if err := h.Node.SyncPath(r.Path); err != nil {
		return st, false, false, err
	}
	// A rank that was let through before this one may have emptied the file meanwhile.
	now, err := h.Node.Stat(r.Path)
	return now, now.Ino == st.Ino && now.Size == st.Size, inUse, err
}

// replace durably gives a name to the hidden file that fill makes.
func (h *home) replace(name string, fill func(hidden string) error) error {
	hidden := partial.Name(h.Job, name)
	err := fill(hidden)
	if err == nil {
		err = h.Node.Rename(hidden, name, 0)
	}
	if err != nil {
		return errors.Join(err, ifPresent(h.Backing.Unlink(hidden)))
	}
	return h.Backing.SyncDir(path.Dir(name))
}

// copyFile leaves the copying to the kernel, so that a filesystem that can share blocks or copy on its
// servers does so.
func (h *home) copyFile(from, to string, st unix.Stat_t) error {
	return h.create(to, from, st, func(source, target backing.Inode) error {
		in, err := os.Open(string(source))
		if err != nil {
			return err
		}
		defer in.Close()
		out, err := os.OpenFile(string(target), os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		_, err = io.CopyN(out, in, st.Size)
		return errors.Join(err, out.Close())
	})
}

// create makes a durable file with the attributes of another.
func (h *home) create(name, like string, st unix.Stat_t, fill func(source, target backing.Inode) error) error {
	f, err := h.Backing.Open(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	target := f.Inode()
	err = h.Backing.WithInode(like, func(source backing.Inode) error {
		copyXattrs(source, target)
		if fill == nil {
			return nil
		}
		return fill(source, target)
	})
	if err == nil {
		_ = target.Chown(-1, int(st.Gid)) // the user may not be in that group
		err = errors.Join(target.Chmod(st.Mode&0o777), target.SetTimes(st.Atim, st.Mtim), f.Sync())
	}
	return errors.Join(err, f.Close())
}

// copyXattrs copies the user's own attributes and the ACL, where the filesystem has them.
func copyXattrs(source, target backing.Inode) {
	buf := make([]byte, 64<<10) // the kernel's limit
	n, _ := source.ListXattr(buf)
	for name := range strings.SplitSeq(string(buf[:max(n, 0)]), "\x00") {
		if !strings.HasPrefix(name, "user.") && name != "system.posix_acl_access" {
			continue
		}
		if n, err := source.GetXattr(name, buf); err == nil {
			_ = target.SetXattr(name, buf[:n], 0) // as cp -p does, it goes on without
		}
	}
}
