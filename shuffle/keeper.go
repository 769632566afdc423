package shuffle

import (
	"encoding/binary"
	"errors"
	"io"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/wire"
)

// storage is an owner's way to the backing file.
type storage interface {
	ReadBulk(p []byte, off int64) (int, error)
	WriteBulk(p []byte, off int64) (int, error)
	WriteDirect(p []byte, off int64) (int, error)
	Sync() error
	Settle() error
	DropCache()
}

// storageFor returns the file's own descriptor or else, since the file may have been renamed, unlinked
// or made read-only, the node that keeps one.
func (f *file) storageFor(access int) (storage, error) {
	o := &f.owned
	o.opening.Lock()
	defer o.opening.Unlock()
	// Caches are not coherent, so an owner that has used the keeper must not change to its own descriptor.
	if !o.kept {
		if b := f.ownDescriptor(access); b != nil {
			return b, nil
		}
		if _, writer := f.fds.get(); writer != nil {
			if err := writer.Settle(); err != nil {
				return nil, err
			}
		}
		o.kept = true
		o.stale.Store(true) // the keeper's cache is another
	}
	i, err := homeAttach.ask(f.node, f.id, none{})
	if err != nil && access == unix.O_RDONLY {
		return nil, err
	} else if err != nil {
		i = *f.info() // the keeper may have outlived the home
	}
	k := keeper{f.node, i.Writer, i.Ino}
	if access != unix.O_RDONLY || i.Reader == i.Writer {
		return k, nil
	}
	if i.Reader == nobody {
		return nil, errUnreadable
	}
	if i.Writer != nobody {
		err = k.Settle()
	}
	k.at = i.Reader
	k.DropCache()
	return k, err
}

var errUnreadable = errors.New("no node may read the backing file")

func (f *file) ownDescriptor(access int) backing.File {
	pick := func() backing.File {
		reader, writer := f.fds.get()
		if access == unix.O_RDONLY {
			return reader
		}
		return writer
	}
	if pick() == nil {
		b, granted, st, err := f.node.openBacking(f.info().Path, access, 0)
		if err == nil && st.Ino == f.fds.ino {
			_ = f.fds.adopt(b, granted) // closes b only if it is spare and unused
		} else if err == nil {
			_ = b.Close()
		}
	}
	return pick()
}

// keeper does backing I/O through another node's descriptor.
type keeper struct {
	node *Node
	at   int
	ino  uint64
}

const (
	keeperRead = iota
	keeperWrite
	keeperSync
	keeperSettle
	keeperDropCache

	keeperHead = 1 + 8 + 8 + 4
)

func (k keeper) call(op byte, p []byte, off int64) (int, error) {
	le := binary.LittleEndian
	c := wire.Call{To: k.at, Method: methodKeeper}
	c.Head = le.AppendUint32(le.AppendUint64(le.AppendUint64([]byte{op}, k.ino), uint64(off)), uint32(len(p)))
	switch op {
	case keeperRead:
		c.Into = [][]byte{p}
	case keeperWrite:
		c.Payload = [][]byte{p}
	}
	head, _, err := k.node.cfg.Wire.Call(c)
	if err != nil {
		return 0, err
	}
	if len(head) != 4 || int(le.Uint32(head)) > len(p) {
		return 0, errMalformed
	}
	return int(le.Uint32(head)), nil
}

func (k keeper) transfer(op byte, p []byte, off int64) (done int, err error) {
	for done < len(p) {
		part := p[done:min(len(p), done+maxChunk)]
		n, err := k.call(op, part, off+int64(done))
		if done += n; err != nil {
			return done, err
		}
		if n < len(part) {
			return done, io.EOF
		}
	}
	return done, nil
}

func (k keeper) ReadBulk(p []byte, off int64) (int, error)    { return k.transfer(keeperRead, p, off) }
func (k keeper) WriteBulk(p []byte, off int64) (int, error)   { return k.transfer(keeperWrite, p, off) }
func (k keeper) WriteDirect(p []byte, off int64) (int, error) { return k.WriteBulk(p, off) }
func (k keeper) Sync() error                                  { _, err := k.call(keeperSync, nil, 0); return err }
func (k keeper) Settle() error                                { _, err := k.call(keeperSettle, nil, 0); return err }
func (k keeper) DropCache()                                   { _, _ = k.call(keeperDropCache, nil, 0) } // the read that follows fails too

func (n *Node) serveKeeper(req *wire.Request) ([]byte, error) {
	le := binary.LittleEndian
	if len(req.Head) != keeperHead {
		return nil, errMalformed
	}
	op, off, size := req.Head[0], int64(le.Uint64(req.Head[9:])), int(le.Uint32(req.Head[17:]))
	d := n.hold(le.Uint64(req.Head[1:]))
	defer n.drop(d) //nolint:errcheck // the file's own hold outlasts this one
	reader, b := d.get()
	if op == keeperRead || op == keeperDropCache {
		b = reader
	}
	if b == nil || size > maxChunk {
		return nil, errMalformed
	}
	var done int
	var err error
	switch op {
	case keeperRead:
		if done, err = b.ReadAt(req.Reply(size), off); errors.Is(err, io.EOF) {
			err = nil
		}
	case keeperWrite:
		chunk := make([]byte, size) // one write, however the payload arrived; this path is rare
		if p := (payload{parts: req.Payload}); p.len() == size {
			p.read(chunk)
			done, err = b.WriteAt(chunk, off)
		}
	case keeperSync:
		err = b.Sync()
	case keeperSettle:
		err = b.Settle()
	case keeperDropCache:
		b.DropCache()
	default:
		err = errMalformed
	}
	return le.AppendUint32(nil, uint32(done)), err
}
