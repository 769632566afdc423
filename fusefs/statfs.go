package fusefs

import (
	"sync"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// spaceAge is how long one answer to statfs serves the node. MPI libraries ask several times in each rank's
// open, only to learn the filesystem's type.
const spaceAge = 100 * time.Millisecond

// space is the backing's latest answer to statfs.
type space struct {
	mu    sync.Mutex
	asked time.Time
	out   fuse.StatfsOut
	err   error // shared too, or callers would wait in turn for a backing that is slow to fail
}

func (fs *filesystem) StatFs(_ <-chan struct{}, _ *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	s, now := &fs.space, time.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	if now.Sub(s.asked) > spaceAge {
		asked := time.Now()
		st, err := fs.Backing.Statfs()
		s.asked, s.err, s.out = asked, err, fuse.StatfsOut{Blocks: st.Blocks, Bfree: st.Bfree, Bavail: st.Bavail, Files: st.Files, Ffree: st.Ffree,
			Bsize: uint32(st.Bsize), Frsize: uint32(st.Frsize), NameLen: uint32(st.Namelen)}
	}
	*out = s.out
	return fs.status(s.err)
}
