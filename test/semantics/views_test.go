package semantics

import (
	"encoding/binary"
	"os"
	"slices"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The interposer's protocol, written out again so that a change to it shows here.
const (
	ioctlProbe = 0x80084ce0
	ioctlView  = 0x60004ce1

	tagRun, tagRepeat, tagConcat, tagShift = 1, 2, 3, 4
)

type chunk struct {
	total, offset, length, _ uint32
	data                     [8176]byte
}

func ioctl(f *os.File, request uintptr, arg unsafe.Pointer) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), request, uintptr(arg)); errno != 0 {
		return errno
	}
	return nil
}

func setView(f *os.File, words ...int64) error {
	encoded, _ := binary.Append(nil, binary.LittleEndian, words)
	for c := (chunk{total: uint32(len(encoded))}); ; c.offset += c.length {
		c.length = uint32(copy(c.data[:], encoded[c.offset:]))
		if err := ioctl(f, ioctlView, unsafe.Pointer(&c)); err != nil || c.offset+c.length == c.total {
			return err
		}
	}
}

func TestViews(t *testing.T) {
	job := start(t, 2, "--rules", rulesFile(t, `passthrough = ["*.log"]`))
	t.Run("only ordinary files take them", func(t *testing.T) {
		var signature [8]byte
		must(t, ioctl(create(t, job.Path(0, "probed")), ioctlProbe, unsafe.Pointer(&signature)))
		same(t, "the signature", signature[:], []byte("lexFS1\x00\x00"))
		for _, f := range []*os.File{create(t, job.Path(0, "a.log")), open(t, job.Mounts[0], os.O_RDONLY)} {
			refused(t, f.Name(), ioctl(f, ioctlProbe, unsafe.Pointer(&signature)), unix.ENOTTY)
			refused(t, f.Name(), setView(f, tagRun, 0, 8), unix.ENOTTY)
		}
	})
	t.Run("two nodes interleave", func(t *testing.T) {
		const runs, run = 700, 576
		strided, listed := create(t, job.Path(0, "array")), create(t, job.Path(1, "array"))
		list := []int64{tagConcat, runs} // long enough for three chunks
		for i := range int64(runs) {
			list = append(list, tagRun, (2*i+1)*run, run)
		}
		must(t, setView(strided, tagRepeat, runs, 2*run, tagRun, 0, run), setView(listed, list...))
		even, odd := noise(1, runs*run), noise(2, runs*run)
		put(t, strided, 0, even)
		put(t, listed, 0, odd)
		holds(t, strided, even)
		_, err := strided.WriteAt([]byte("xx"), runs*run-1)
		refused(t, "past the end of the view", err, unix.EINVAL)

		var want []byte
		for at := 0; at < runs*run; at += run {
			want = append(append(want, even[at:at+run]...), odd[at:at+run]...)
		}
		fileHolds(t, listed.Name(), want)
		must(t, setView(listed))
		holds(t, listed, want)
	})
	t.Run("malformed ones change nothing", func(t *testing.T) {
		f := create(t, job.Path(0, "victim"))
		for name, words := range map[string][]int64{
			"unknown tag":     {9, 0, 8},
			"cut short":       {tagRepeat, 4, 16},
			"trailing words":  {tagRun, 0, 8, 0},
			"negative offset": {tagRun, -8, 8},
			"negative length": {tagRun, 0, -8},
			"overlapping":     {tagRepeat, 4, 4, tagRun, 0, 8},
			"descending":      {tagConcat, 2, tagRun, 100, 8, tagRun, 0, 8},
			"missing parts":   {tagConcat, 1 << 60},
		} {
			refused(t, name, setView(f, words...), unix.EINVAL)
		}
		if setView(f, tagRepeat, 1<<40, 1<<40, tagRun, 0, 8) == nil {
			t.Error("a view that ends past the largest offset was taken")
		}
		refused(t, "too deep", setView(f, append(slices.Repeat([]int64{tagShift, 1}, 500), tagRun, 0, 8)...), unix.E2BIG)
		refused(t, "too long", ioctl(f, ioctlView, unsafe.Pointer(&chunk{total: 1 << 30, length: 8})), unix.E2BIG)
		for name, c := range map[string]*chunk{
			"out of order":          {total: 24, offset: 8, length: 16},
			"longer than the view":  {total: 24, length: 32},
			"longer than the chunk": {total: 1 << 20, length: 8177},
		} {
			refused(t, name, ioctl(f, ioctlView, unsafe.Pointer(c)), unix.EINVAL)
		}
		put(t, f, 0, []byte("plain"))
		fileHolds(t, job.Path(1, "victim"), []byte("plain"))
	})
}
