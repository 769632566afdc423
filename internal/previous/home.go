package previous

import (
	"fmt"
	"math"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/coalesce"
	"github.com/lexfs/lexfs/internal/wire"
)

// home serves the names that hash to this node. A name's lock is taken before the home's.
type home struct {
	Config
	keeps coalesce.Group[keepRequest, wire.None]
	opens coalesce.Group[openRequest, opened]

	mu       sync.Mutex
	names    map[string]*name
	warnings []string
}

type name struct {
	mu      sync.Mutex
	kept    uint64 // the inode that last gave the name up to an empty file
	copied  uint64 // the inode that was last copied
	emptied uint64
	filled  int64 // bytes written since the file was last empty, or more than any file holds if it has not been
	inPlace int64 // bytes written over an earlier dump
	size    int64 // at the latest open
	warned  bool
}

func (h *home) lock(path string) (*name, error) {
	if !backing.Confined(path) || !h.Rules.KeepsPrevious(path) {
		return nil, unix.EINVAL
	}
	h.mu.Lock()
	n := h.names[path]
	if n == nil {
		n = &name{filled: math.MaxInt64 / 2}
		h.names[path] = n
	}
	h.mu.Unlock()
	n.mu.Lock()
	return n, nil
}

func (h *home) keep(_ int, r keepRequest) (wire.None, error) {
	return h.keeps.Do(r, func() (none wire.None, err error) {
		n, err := h.lock(r.Path)
		if err != nil {
			return none, err
		}
		defer n.mu.Unlock()
		if err = h.keepFile(n, r); err == nil {
			n.emptied++
			n.filled, n.inPlace = 0, 0
		}
		return none, err
	})
}

func (h *home) opened(_ int, r openRequest) (opened, error) {
	return h.opens.Do(r, func() (o opened, err error) {
		n, err := h.lock(r.Path)
		if err != nil {
			return o, err
		}
		defer n.mu.Unlock()
		st, err := h.Backing.Stat(r.Path)
		if ifPresent(err) != nil {
			return o, err
		}
		absent := err != nil
		if o.Emptied = n.emptied; !absent && st.Ino != n.kept { // the number may be in use again
			o.Kept = n.kept
		}
		if r.Writing != 0 && r.Writing != o.Kept && (r.Writing != st.Ino || st.Nlink > 1) {
			if err := h.separate(r.Path+rules.PreviousSuffix, r.Writing); err != nil {
				return o, h.reportUnkept(r.Path, err)
			}
		}
		if absent {
			return o, nil
		}
		if n.size = st.Size; st.Size == 0 && n.filled >= math.MaxInt64/2 {
			n.filled = 0
		}
		// A file that was given its size and is now being filled holds no earlier dump.
		if o.Old = min(st.Size, n.filled); o.Old <= st.Size/2 {
			o.Old = 0
		}
		return o, nil
	})
}

func (h *home) wrote(_ int, w written) (none wire.None, err error) {
	path := w.Version.Path
	n, err := h.lock(path)
	if err != nil {
		return none, err
	}
	defer n.mu.Unlock()
	if n.filled += w.All; w.Version.Emptied == n.emptied {
		n.inPlace += w.InPlace
	}
	if n.warned || n.inPlace == 0 || n.inPlace <= n.size/2 {
		return none, nil
	}
	n.warned = true
	warning := fmt.Sprintf("%q was rewritten in place, so keep_previous could not keep it as %q: have the application truncate or remove it first",
		path, path+rules.PreviousSuffix)
	h.Log.Warn().Msg(warning)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.warnings = append(h.warnings, warning)
	return none, nil
}
