package shuffle

import (
	"errors"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
)

// descriptors are this node's open backing files for one inode. While any node holds one, the inode's
// number cannot pass to another file.
type descriptors struct {
	ino uint64

	// These are guarded by Node.mu.
	refs int
	file *file // nil unless the node is a member of the inode's record

	mu             sync.Mutex
	reader, writer backing.File // either may be nil, and they may be the same
}

func (n *Node) hold(ino uint64) *descriptors {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.holdLocked(ino)
}

func (n *Node) holdLocked(ino uint64) *descriptors {
	d := n.descriptors[ino]
	if d == nil {
		d = &descriptors{ino: ino}
		n.descriptors[ino] = d
	}
	d.refs++
	return d
}

// drop undoes hold, and closes the files if nobody else holds them.
func (n *Node) drop(d *descriptors) (err error) {
	n.mu.Lock()
	d.refs--
	last := d.refs == 0
	if last {
		delete(n.descriptors, d.ino)
	}
	n.mu.Unlock()
	if !last {
		return nil
	}
	reader, writer := d.get()
	if writer != nil {
		err = writer.Close()
	}
	if reader != nil && reader != writer {
		_ = reader.Close() // nothing was written through it
	}
	return err
}

func (d *descriptors) get() (reader, writer backing.File) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.reader, d.writer
}

// either returns a descriptor for calls that need no access rights, or nil.
func (d *descriptors) either() backing.File {
	reader, writer := d.get()
	if writer != nil {
		return writer
	}
	return reader
}

// adopt keeps b if it gives an access that the node lacks, and closes it otherwise.
func (d *descriptors) adopt(b backing.File, access int) error {
	d.mu.Lock()
	kept := false
	if d.reader == nil && access != unix.O_WRONLY {
		d.reader, kept = b, true
	}
	if d.writer == nil && access != unix.O_RDONLY {
		d.writer, kept = b, true
	}
	d.mu.Unlock()
	if kept {
		return nil
	}
	return b.Close()
}

// openBacking opens a regular file. A writer gets to read too, if it may, since holes are filled by reading.
func (n *Node) openBacking(path string, flags int, mode uint32) (b backing.File, access int, st unix.Stat_t, err error) {
	create := flags & (unix.O_CREAT | unix.O_EXCL)
	if access = flags & unix.O_ACCMODE; access != unix.O_RDONLY || flags&unix.O_TRUNC != 0 {
		access = unix.O_RDWR
	}
	b, err = n.cfg.Backing.Open(path, access|create, mode)
	if errors.Is(err, unix.EACCES) && flags&unix.O_ACCMODE == unix.O_WRONLY {
		access = unix.O_WRONLY
		b, err = n.cfg.Backing.Open(path, access|create, mode)
	}
	if err != nil {
		return nil, 0, st, err
	}
	st, err = b.Stat()
	switch {
	case err != nil:
	case st.Mode&unix.S_IFMT == unix.S_IFDIR:
		err = unix.EISDIR
	case !isRegular(&st):
		err = unix.ENXIO
	default:
		return b, access, st, nil
	}
	return nil, 0, st, errors.Join(err, b.Close())
}

func isRegular(st *unix.Stat_t) bool { return st.Mode&unix.S_IFMT == unix.S_IFREG }
