package fusefs

import (
	"errors"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/fusefs/internal/inodes"
)

// An open(2) of an existing name is a lookup and then an open, and another node may remove the name in
// between. The open cannot answer ENOENT, because the kernel does not say whether O_CREAT was given.
// It answers ESTALE, and the kernel starts again, but only once. So that the second try cannot lose the
// same race, its lookup opens the file ahead, and its open takes that handle.

// A second try that finds no file sends no open, so the wait for one is bounded.
const (
	retryWindow  = time.Second
	retryLookups = 8
)

type retry struct {
	path    string
	kind    inodes.Kind
	flags   int
	lookups int
	handle  *handle
	expiry  *time.Timer
}

// retries holds the second tries by thread. Whoever takes one out owns it.
type retries struct{ sync.Map }

func (t *retries) take(thread uint32) *retry {
	if r, ok := t.LoadAndDelete(thread); ok {
		r := r.(*retry)
		r.expiry.Stop()
		return r
	}
	return nil
}

func (fs *filesystem) keepRetry(thread uint32, r retry) {
	r.expiry = time.AfterFunc(retryWindow, func() { fs.endRetry(thread) })
	if _, taken := fs.retries.LoadOrStore(thread, &r); taken && r.handle != nil {
		fs.discard(r.handle) // callers in another pid namespace are all thread 0
	}
}

func (fs *filesystem) expectRetry(thread uint32, path string, k inodes.Kind, flags int) {
	if k == inodes.Shuffled || k == inodes.Passthrough {
		fs.keepRetry(thread, retry{path: path, kind: k, flags: flags})
	}
}

// isSecondTry reports whether an ESTALE would reach the caller. A name that keeps changing between a
// link and a file then gets the backing's own error.
func (fs *filesystem) isSecondTry(thread uint32) bool {
	_, ok := fs.retries.Load(thread)
	return ok
}

func (fs *filesystem) endRetry(thread uint32) {
	if r := fs.retries.take(thread); r != nil && r.handle != nil {
		fs.discard(r.handle)
	}
}

// openAhead is called by each lookup. It fails only if the file of a second try is absent.
func (fs *filesystem) openAhead(thread uint32, path string) error {
	found, _ := fs.retries.Load(thread)
	r, ok := found.(*retry)
	if !ok || r.path != path {
		return nil
	}
	fs.endRetry(thread)
	if r.lookups == retryLookups {
		return nil
	}
	next := retry{path: path, kind: r.kind, flags: r.flags, lookups: r.lookups + 1}
	var err error
	next.handle, err = fs.open(path, next.kind, next.flags&^unix.O_TRUNC, 0, thread)
	fs.keepRetry(thread, next)
	if errors.Is(err, unix.ENOENT) {
		return err
	}
	return nil
}

// openedAhead returns the handle that the lookup opened for this open, if it did. It must be of the same
// file as the inode's other handle, if there is one.
func (fs *filesystem) openedAhead(thread uint32, path string, flags int, other *handle) (*handle, error) {
	r := fs.retries.take(thread)
	if r == nil || r.handle == nil {
		return nil, nil
	}
	if r.path != path || r.flags != flags || other != nil && other.key != r.handle.key {
		fs.discard(r.handle)
		return nil, nil
	}
	if flags&unix.O_TRUNC != 0 {
		if err := fs.truncateOpen(r.handle, path, 0); err != nil {
			fs.discard(r.handle)
			return nil, err
		}
	}
	return r.handle, nil
}
