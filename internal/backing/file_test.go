package backing

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func create(t *testing.T, d *Dir) File {
	f, err := d.Open("file", os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o644)
	must(t, err)
	return f
}

func TestWritesAreWholeAtAnyAlignment(t *testing.T) {
	memory, err := unix.Mmap(-1, 0, 5*directAlign, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	must(t, err)
	defer func() { must(t, unix.Munmap(memory)) }()
	_, err = rand.NewChaCha8([32]byte{}).Read(memory)
	must(t, err)

	for _, fault := range []error{nil, io.ErrShortWrite} {
		d := newDir(t, func(op Op, _ string) error {
			if op == OpWrite {
				return fault
			}
			return nil
		})
		before := descriptors(t)
		for _, write := range []func(File, []byte, int64) (int, error){File.WriteAt, File.WriteDirect} {
			for _, r := range [][2]int{{0, 1}, {5, 900}, {0, 2 * directAlign}, {1, 2 * directAlign}, {directAlign, 3*directAlign + 7}, {4097, 5*directAlign - 1}} {
				f, p := create(t, d), memory[r[0]:r[1]]
				n, err := write(f, p, int64(r[0]))
				must(t, errors.Join(err, f.Close()))
				got, err := os.ReadFile(d.Path() + "/file")
				if err != nil || n != len(p) || !bytes.Equal(got, append(make([]byte, r[0]), p...)) {
					t.Errorf("bytes %v with fault %v: wrote %d and read %d, which differ; %v", r, fault, n, len(got), err)
				}
			}
		}
		if after := descriptors(t); after != before {
			t.Errorf("%d descriptors became %d", before, after)
		}
	}
}

func TestAFailedWriteCountsWhatLanded(t *testing.T) {
	faults := []error{io.ErrShortWrite, unix.ENOSPC}
	f := create(t, newDir(t, func(op Op, _ string) (err error) {
		if op == OpWrite {
			err, faults = faults[0], faults[1:]
		}
		return err
	}))
	defer f.Close()
	if n, err := f.WriteAt([]byte("abcdefgh"), 1<<32); n != 4 || !errors.Is(err, unix.ENOSPC) {
		t.Errorf("wrote %d, %v", n, err)
	}
	p := make([]byte, 8)
	if n, err := f.ReadAt(p, 1<<32); string(p[:n]) != "abcd" || !errors.Is(err, io.EOF) {
		t.Errorf("read %q, %v", p[:n], err)
	}
}

func TestEachCallOnAFileMeetsItsFault(t *testing.T) {
	var failing Op
	d := newDir(t, func(op Op, _ string) error {
		if op == failing {
			return unix.EIO
		}
		return nil
	})
	before := descriptors(t)
	f := create(t, d)
	second := func(_ any, err error) error { return err }
	for i, c := range []struct {
		op   Op
		call func() error
	}{
		{OpWrite, func() error { return second(f.WriteAt([]byte("x"), 0)) }},
		{OpWrite, func() error { return second(f.WriteDirect([]byte("x"), 0)) }},
		{OpRead, func() error { return second(f.ReadAt(make([]byte, 1), 0)) }},
		{OpTruncate, func() error { return f.Truncate(9) }},
		{OpAllocate, func() error { return f.Allocate(0, 0, 9) }},
		{OpStat, func() error { return second(f.Stat()) }},
		{OpSync, f.Sync},
		{OpSync, func() error { return d.SyncDir(".") }},
		{OpClose, f.Flush},
		{OpClose, f.Close},
	} {
		failing = c.op
		if err := c.call(); !errors.Is(err, unix.EIO) || !strings.HasPrefix(err.Error(), string(c.op)) {
			t.Errorf("call %d, %s: %v", i, c.op, err)
		}
	}
	if st, err := d.Stat("file"); err != nil || st.Size != 0 || descriptors(t) != before {
		t.Errorf("failed calls left %d bytes and %d descriptors more; %v", st.Size, descriptors(t)-before, err)
	}
}

func TestInodeFollowsTheFileNotItsName(t *testing.T) {
	d := newDir(t, nil)
	f := create(t, d)
	defer f.Close()
	must(t, errors.Join(d.Rename("file", "moved", 0), d.Mknod("file", unix.S_IFREG|0o600, 0)))
	must(t, errors.Join(f.Inode().Chmod(0o444), f.Inode().SetTimes(unix.Timespec{Sec: 1}, unix.Timespec{Sec: 2})))
	moved, err := d.Stat("moved")
	must(t, err)
	if other, err := d.Stat("file"); err != nil || other.Mode&0o777 != 0o600 || moved.Mode&0o777 != 0o444 || moved.Mtim.Sec != 2 {
		t.Errorf("the file has mode %o and time %d, and its old name mode %o; %v", moved.Mode, moved.Mtim.Sec, other.Mode, err)
	}
}
