// Package partial names the hidden files that hold checkpoints until they are published. A name tells
// which job wrote the file and which final name, in the same directory, it was meant for.
package partial

import (
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"path"
	"strings"
)

const (
	prefix  = ".lexfs-part."
	maxName = 255
)

// Tag stands for a job's id, which may be any text, in the names of its files.
func Tag(job string) string {
	sum := sha256.Sum256([]byte(job))
	return fmt.Sprintf("%x", sum[:4])
}

// Name returns a path that no other file has had, beside final.
func Name(job, final string) string {
	dir, base := path.Split(final)
	name := prefix + Tag(job) + "." + rand.Text()[:12] + "." + base
	return dir + name[:min(len(name), maxName)]
}

// Parse takes apart the last element of a Name. A very long final name has lost its end.
func Parse(base string) (tag, final string, ok bool) {
	rest, ok := strings.CutPrefix(base, prefix)
	fields := strings.SplitN(rest, ".", 3)
	if !ok || len(fields) != 3 {
		return "", "", false
	}
	return fields[0], fields[2], true
}
