package main

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

var dimensionSeparator = regexp.MustCompile(`\s*[.,xX×]\s*|\s+`)

// dimensions is a flag typed as 32.32.256, 32x32x256 or 32,32,256.
type dimensions []int64

func (d *dimensions) Type() string   { return "dims" }
func (d *dimensions) String() string { return d.join(".") }

func (d *dimensions) Set(text string) error {
	*d = nil
	for _, field := range dimensionSeparator.Split(strings.Trim(text, "[] \t\r\n"), -1) {
		n, err := strconv.ParseInt(field, 10, 64)
		if err != nil || n < 1 {
			return fmt.Errorf("%q is not a whole number from 1 to 2^63-1; write dimensions like 32.32.256 or 32x32x256", field)
		}
		*d = append(*d, n)
	}
	return nil
}

func (d dimensions) join(separator string) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint([]int64(d)), "[]"), " ", separator)
}
