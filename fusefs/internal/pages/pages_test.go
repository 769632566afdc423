package pages

import (
	"testing"

	"github.com/hanwen/go-fuse/v2/fuse"
)

// text is a file that somebody is writing.
type text string

func (text) Lease() (uint64, bool)                     { return 0, false }
func (s text) Size() (int64, error)                    { return int64(len(s)), nil }
func (s text) ReadAt(p []byte, off int64) (int, error) { return copy(p, s[off:]), nil }

type kernel struct {
	stored   string
	dropping func()
}

func (k *kernel) InodeNotify(uint64, int64, int64) fuse.Status {
	k.dropping()
	return fuse.OK
}

func (k *kernel) InodeNotifyStoreCache(_ uint64, _ int64, data []byte) fuse.Status {
	k.stored += string(data)
	return fuse.OK
}

// A thread that opens a file O_RDWR and then O_RDONLY gets one inode for both.
func TestOneDescriptorsRefreshDoesNotShowThroughAnother(t *testing.T) {
	k, inode, file := &kernel{}, &Inode{}, text("abc")
	cache := &Cache{Kernel: k}
	direct, cached := cache.Open(file, 1, 1, inode, false), cache.Open(file, 1, 1, inode, true)
	cached.Follow()
	inode.Filled(len(file))
	k.dropping = func() {
		if cached.inode.refreshing.TryLock() {
			t.Error("a read could be let through to pages that are still being dropped")
		}
	}
	if direct.Refresh(); k.stored != "c" {
		t.Errorf("%q was stored as the last byte, in a page that the other descriptor reads", k.stored)
	}
}

// The kernel ignores an answer that a drop overtakes, and then keeps a size that is too large.
func TestDropsDoNotKeepTheKernelFromLearningOfATruncate(t *testing.T) {
	for name, paged := range map[string]bool{"with pages": true, "without": false} {
		for _, dropFirst := range []bool{true, false} {
			drops, inode, file := 0, &Inode{}, text("abc")
			k := (&Cache{Kernel: &kernel{dropping: func() { drops++ }}}).Open(file, 1, 1, inode, paged)
			read := func() {
				if err := k.Check(&fuse.Attr{Size: uint64(len(file))}, func() error { return nil }); err != nil {
					t.Fatal(err)
				}
				if paged {
					inode.Filled(len(file))
				}
			}
			read()
			inode.Told(100)
			if dropFirst {
				k.Refresh()
				read()
			} else {
				read()
				k.Refresh()
			}
			if paged {
				drops = 0
			}
			if read(); drops > 0 {
				t.Errorf("%s, drop first %v: no answer was sure to count", name, dropFirst)
			}
		}
	}
}
