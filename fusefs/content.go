package fusefs

import (
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle"
)

// content is the bytes of an open file. The methods mean what shuffle.Handle's do. Only shuffled files
// are given any view but the identity.
type content interface {
	Read(v *layout.View, packed int64, p []byte) (int, error)
	Write(v *layout.View, packed int64, p []byte) error
	Append(p []byte) (off int64, err error)
	Truncate(size int64) error
	Allocate(mode uint32, off, n int64) error
	Stat() (unix.Stat_t, error)
	Inode() backing.Inode
	// Close is close(2) of one descriptor. Its duplicates may go on.
	Close() error
	// Abandon is Close for a writer that was killed, and so may not have finished.
	Abandon() error
	Sync() error
	Release() error
}

// shuffled is an ordinary file.
type shuffled struct{ *shuffle.Handle }

func (s shuffled) Abandon() error {
	s.Interrupt()
	return s.Close()
}

// block is one rank's block of a checkpoint.
type block struct{ *checkpoint.Block }

func (b block) Read(_ *layout.View, off int64, p []byte) (int, error) { return b.ReadAt(p, off) }

func (b block) Write(_ *layout.View, off int64, p []byte) error {
	_, err := b.WriteAt(p, off)
	return err
}

func (b block) Append(p []byte) (int64, error) {
	st, err := b.Stat()
	if err != nil {
		return 0, err
	}
	return st.Size, b.Write(nil, st.Size, p)
}

// Allocate has no space to reserve, but must not pretend to have zeroed anything.
func (b block) Allocate(mode uint32, _, _ int64) error {
	if mode&^unix.FALLOC_FL_KEEP_SIZE != 0 {
		return unix.EOPNOTSUPP
	}
	return nil
}

func (b block) Inode() backing.Inode { return "" }
func (b block) Close() error         { return b.Block.Close(0, false) }
func (b block) Abandon() error       { return b.Block.Close(0, true) }
