// Package storage is a node's way to the backing files: through a descriptor of its own, or else
// through the keeper's. It also hides that the backing's caches may not be coherent between nodes.
//
// Locks are taken in this order: File.committing, File.choosing, File.dropping, Table.mu, Descriptors.mu.
package storage

import (
	"errors"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/wire"
)

// Table is a node's open backing files.
type Table struct {
	dir  *backing.Dir
	wire *wire.Endpoint

	mu      sync.Mutex
	byInode map[uint64]*Descriptors
}

// NewTable returns an empty table, and serves the owners that use this node as their keeper.
func NewTable(dir *backing.Dir, e *wire.Endpoint) *Table {
	t := &Table{dir: dir, wire: e, byInode: map[uint64]*Descriptors{}}
	t.serveKeeper()
	return t
}

// Descriptors are this node's open backing files for one inode. While any node holds one, the inode's
// number cannot pass to another file.
type Descriptors struct {
	// Opening lets the ranks that open a file together share one call to its home.
	Opening sync.Mutex

	table *Table
	ino   uint64
	refs  int // guarded by table.mu

	mu             sync.Mutex
	reader, writer backing.File // either may be nil, and they may be the same
}

// Hold returns an inode's descriptors, which stay open until Drop.
func (t *Table) Hold(ino uint64) *Descriptors {
	t.mu.Lock()
	defer t.mu.Unlock()
	d := t.byInode[ino]
	if d == nil {
		d = &Descriptors{table: t, ino: ino}
		t.byInode[ino] = d
	}
	d.refs++
	return d
}

// Drop undoes Hold, and closes the files if nobody else holds them.
func (d *Descriptors) Drop() (err error) {
	t := d.table
	t.mu.Lock()
	d.refs--
	last := d.refs == 0
	if last {
		delete(t.byInode, d.ino)
	}
	t.mu.Unlock()
	if !last {
		return nil
	}
	reader, writer := d.Get()
	if writer != nil {
		err = writer.Close()
	}
	if reader != nil && reader != writer {
		_ = reader.Close() // nothing was written through it
	}
	return err
}

// Get returns the descriptor of each kind, or nil.
func (d *Descriptors) Get() (reader, writer backing.File) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.reader, d.writer
}

// Either returns a descriptor for calls that need no access rights, or nil.
func (d *Descriptors) Either() backing.File {
	reader, writer := d.Get()
	if writer != nil {
		return writer
	}
	return reader
}

// Adopt keeps b if it gives an access that the node lacks, and closes it otherwise.
func (d *Descriptors) Adopt(b backing.File, access int) error {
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

// Open opens a regular file. A writer gets to read too, if it may, since holes are filled by reading.
// On Lustre st has no size.
func (t *Table) Open(path string, flags int, mode uint32) (b backing.File, access int, st unix.Stat_t, err error) {
	create := flags & (unix.O_CREAT | unix.O_EXCL)
	if access = flags & unix.O_ACCMODE; access != unix.O_RDONLY || flags&unix.O_TRUNC != 0 {
		access = unix.O_RDWR
	}
	b, err = t.dir.Open(path, access|create, mode)
	if errors.Is(err, unix.EACCES) && flags&unix.O_ACCMODE == unix.O_WRONLY {
		access = unix.O_WRONLY
		b, err = t.dir.Open(path, access|create, mode)
	}
	if err != nil {
		return nil, 0, st, err
	}
	if t.dir.Lustre() != nil {
		st, err = b.Identify()
	} else {
		st, err = b.Stat()
	}
	switch {
	case err != nil:
	case st.Mode&unix.S_IFMT == unix.S_IFDIR:
		err = unix.EISDIR
	case st.Mode&unix.S_IFMT != unix.S_IFREG:
		err = unix.ENXIO
	default:
		return b, access, st, nil
	}
	return nil, 0, st, errors.Join(err, b.Close())
}
