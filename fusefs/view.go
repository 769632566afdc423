package fusefs

import (
	"encoding/binary"
	"errors"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/fusefs/internal/door"
	"github.com/lexfs/lexfs/layout"
)

// The interposer's requests. A chunk is four 32-bit words (the view's length, this piece's offset and
// length, padding) and then the piece.
const (
	ioctlProbe = 2<<30 | 8<<16 | 'L'<<8 | 0xE0         // _IOR('L', 0xE0, uint64_t)
	ioctlView  = 1<<30 | chunkSize<<16 | 'L'<<8 | 0xE1 // _IOW('L', 0xE1, chunk)
	ioctlPass  = 2<<30 | passSize<<16 | 'L'<<8 | 0xE8  // _IOR('L', 0xE8, pass)

	passSize  = uint32(len(door.Pass{}))
	chunkSize = 8192
	chunkHead = 16
	signature = "lexFS1\x00\x00"
)

func (fs *filesystem) Ioctl(_ <-chan struct{}, in *fuse.IoctlIn, arg []byte, _ *fuse.IoctlOut, reply []byte) fuse.Status {
	h := fs.handles.get(in.Fh)
	ordinary := fs.takesViews(h)
	switch {
	case ordinary && in.Cmd == ioctlProbe:
		copy(reply, signature)
		return fuse.OK
	case ordinary && in.Cmd == ioctlPass && fs.door != nil:
		pass := fs.door.Pass(h.ticket(in.Pid))
		copy(reply, pass[:])
		return fuse.OK
	case ordinary && in.Cmd == ioctlView && len(arg) == chunkSize:
		view, err := h.receiveView(arg)
		if view != nil {
			h.view.Store(view)
			if h.cached.Load() {
				h.pages.Forget()
			}
			if view != layout.Identity {
				fs.views.Add(1)
			}
		}
		return fs.status(err)
	}
	return fs.status(fs.layoutIoctl(in, reply))
}

// receiveView takes one chunk, and returns the view after the last. An error forgets the earlier chunks.
func (h *handle) receiveView(chunk []byte) (*layout.View, error) {
	word := func(i int) uint32 { return binary.NativeEndian.Uint32(chunk[4*i:]) }
	total, offset, length := word(0), word(1), word(2)

	h.mu.Lock()
	defer h.mu.Unlock()
	encoded := h.incoming
	h.incoming = nil
	if offset == 0 {
		encoded, h.expected = nil, total
	}
	switch {
	case total > layout.MaxEncodedView:
		return nil, unix.E2BIG
	case total != h.expected || int(offset) != len(encoded) || length > min(chunkSize-chunkHead, total-offset):
		return nil, unix.EINVAL
	case total == 0:
		return layout.Identity, nil
	}
	if encoded = append(encoded, chunk[chunkHead:][:length]...); len(encoded) < int(total) {
		h.incoming = encoded
		return nil, nil
	}
	view, err := layout.ParseView(encoded)
	if errors.Is(err, layout.ErrTooLarge) {
		return nil, unix.E2BIG
	} else if err != nil {
		return nil, unix.EINVAL
	}
	return view, nil
}
