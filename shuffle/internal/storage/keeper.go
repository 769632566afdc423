package storage

import (
	"encoding/binary"
	"errors"
	"io"

	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

// keeper does backing I/O through another node's descriptor. That is rare, so it is plain and not fast.
type keeper struct {
	wire *wire.Endpoint
	node int
	ino  uint64
}

func (k keeper) head(off int64) []byte {
	return binary.LittleEndian.AppendUint64(binary.LittleEndian.AppendUint64(nil, k.ino), uint64(off))
}

func (k keeper) ReadBulk(p []byte, off int64) (done int, err error) {
	for done < len(p) {
		part := p[done:min(len(p), done+proto.MaxPayload)]
		reply, err := proto.KeeperBytes.Fetch(k.wire, k.node, k.head(off+int64(done)), [][]byte{part})
		if err != nil {
			return done, err
		}
		if done += min(int(reply[0]), len(part)); int(reply[0]) < len(part) {
			return done, io.EOF
		}
	}
	return done, nil
}

// WriteBulk sends a piece again if a lost connection cut it off.
func (k keeper) WriteBulk(p []byte, off int64) (done int, err error) {
	for done < len(p) && err == nil {
		var reply wire.Reply
		part := p[done:min(len(p), done+proto.MaxPayload)]
		reply, err = proto.KeeperBytes.Send(k.wire, k.node, k.head(off+int64(done)), [][]byte{part})
		done += int(reply[0])
	}
	return done, err
}

func (k keeper) call(op proto.KeeperOp) error {
	_, err := proto.KeeperCall.Call(k.wire, k.node, proto.KeeperRequest{Ino: k.ino, Op: op})
	return err
}

func (k keeper) WriteDirect(p []byte, off int64) (int, error) { return k.WriteBulk(p, off) }
func (k keeper) Sync() error                                  { return k.call(proto.KeeperSync) }
func (k keeper) WriteBack() error                             { return k.Sync() }
func (k keeper) Commit() error                                { return k.call(proto.KeeperCommit) }
func (k keeper) Flush() error                                 { return k.call(proto.KeeperFlush) }
func (k keeper) DropCache()                                   { _ = k.call(proto.KeeperDropCache) } // the read that follows fails too

func (t *Table) serveKeeper() {
	proto.KeeperBytes.Serve(t.wire, t.moveBytes)
	proto.KeeperCall.Serve(t.wire, func(_ int, req proto.KeeperRequest) (_ wire.None, err error) {
		d := t.Hold(req.Ino)
		defer d.Drop() //nolint:errcheck // the file's own hold outlasts this one
		switch reader, writer := d.Get(); {
		case req.Op == proto.KeeperDropCache && reader != nil:
			reader.DropCache()
		case req.Op == proto.KeeperSync && writer != nil:
			err = writer.Sync()
		case req.Op == proto.KeeperCommit && writer != nil:
			err = writer.Commit()
		case req.Op == proto.KeeperFlush && writer != nil:
			err = writer.Flush()
		default:
			err = proto.ErrMalformed
		}
		return wire.None{}, err
	})
}

func (t *Table) moveBytes(req *wire.Transfer) (wire.Reply, error) {
	if len(req.Head) != 16 {
		return wire.Reply{}, proto.ErrMalformed
	}
	d, off := t.Hold(binary.LittleEndian.Uint64(req.Head)), int64(binary.LittleEndian.Uint64(req.Head[8:]))
	defer d.Drop() //nolint:errcheck // as above
	reader, writer := d.Get()
	p := make([]byte, req.Len)
	switch {
	case req.Fetch && reader != nil:
		n, err := reader.ReadAt(p, off)
		if err == nil || errors.Is(err, io.EOF) {
			err = req.Write([][]byte{p})
		}
		return wire.Reply{int64(n)}, err
	case !req.Fetch && writer != nil:
		if _, cut := req.Read([][]byte{p}); cut != nil {
			return wire.Reply{}, nil
		}
		n, err := writer.WriteAt(p, off)
		return wire.Reply{int64(n)}, err
	}
	return wire.Reply{}, proto.ErrMalformed
}
