package convert

import (
	"errors"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/rules"
)

// blockFiles lends out the block files of one checkpoint. Each stays open from its first byte to its
// last if the limit on descriptors allows, and is otherwise opened for each use.
type blockFiles struct {
	array *rules.Array
	flag  int
	files []blockFile
	spare atomic.Int64 // descriptors that may still be kept
}

type blockFile struct {
	path string

	mu   sync.Mutex
	kept *os.File
	left int64 // bytes not yet moved
}

// fileCount is the number of files that hold an array's blocks.
func fileCount(a *rules.Array) int {
	if a.Shared() {
		return 1
	}
	return int(a.Ranks())
}

func fileSize(a *rules.Array, i int) int64 {
	if a.Shared() {
		return a.Start(a.Ranks())
	}
	return a.BlockSize(int64(i))
}

func newBlockFiles(a *rules.Array, paths []string, flag int) *blockFiles {
	b := &blockFiles{array: a, flag: flag, files: make([]blockFile, len(paths))}
	for i, path := range paths {
		b.files[i].path, b.files[i].left = path, fileSize(a, i)
	}
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) == nil {
		b.spare.Store(int64(min(limit.Cur/2, 4096)) - 2*maxWorkers)
	}
	return b
}

// with calls move with the file that holds a share, and the offset there of the share's block.
func (b *blockFiles) with(s share, move func(f *os.File, base int64) error) error {
	i, base := s.rank, int64(0)
	if b.array.Shared() {
		i, base = 0, b.array.Start(s.rank)
	}
	file := &b.files[i]
	f, kept, err := b.open(file)
	if err != nil {
		return err
	}
	if err = move(f, base); !kept {
		err = errors.Join(err, f.Close())
	}
	file.mu.Lock()
	defer file.mu.Unlock()
	if file.left -= s.to - s.from; file.left == 0 {
		err = errors.Join(err, b.drop(file))
	}
	return err
}

func (b *blockFiles) open(file *blockFile) (f *os.File, kept bool, err error) {
	file.mu.Lock()
	defer file.mu.Unlock()
	if file.kept != nil {
		return file.kept, true, nil
	}
	if f, err = os.OpenFile(file.path, b.flag, 0); err == nil && b.spare.Load() > 0 {
		b.spare.Add(-1)
		file.kept = f
	}
	return f, file.kept != nil, err
}

func (b *blockFiles) drop(file *blockFile) error {
	f := file.kept
	if f == nil {
		return nil
	}
	file.kept = nil
	b.spare.Add(1)
	return f.Close()
}

// abandon closes what a failed conversion left open.
func (b *blockFiles) abandon() {
	for i := range b.files {
		_ = b.drop(&b.files[i]) // the conversion has its error already
	}
}

// startStoring has the kernel write out a range now, so that the final sync has little left to do.
func startStoring(f *os.File, off, n int64) {
	_ = unix.SyncFileRange(int(f.Fd()), off, n, unix.SYNC_FILE_RANGE_WRITE) // the sync reports any error
}
