package npy

import (
	"encoding/binary"
	"testing"
)

func TestTypesHaveNumpysNames(t *testing.T) {
	for text, want := range map[string]string{
		"<f8": "<f8", ">c16": ">c16", ">u1": "|u1", "<S16": "|S16", "np.int8": "|i1", "UInt8": "|u1", "b1": "|b1",
		"": "", "f": "", "f3": "", "c4": "", "S0": "", "float8": "", "real*8": "", "<U4": "", "V9223372036854775808": "",
	} {
		if got, err := ParseType(text); (err == nil) != (want != "") || err == nil && got.String() != want {
			t.Errorf("%q is %v, %v; want %q", text, got, err, want)
		}
	}
}

// Whatever is accepted must come back from its own name, and give a header of the length that it states.
func FuzzParseType(f *testing.F) {
	f.Add(">c16", uint8(1), uint32(5), false)
	f.Add("numpy.float32", uint8(3), uint32(1), true)
	f.Fuzz(func(t *testing.T, text string, words uint8, sites uint32, fortran bool) {
		dtype, err := ParseType(text)
		if err != nil {
			return
		}
		if again, err := ParseType(dtype.String()); again != dtype {
			t.Fatalf("%v came back as %v, %v", dtype, again, err)
		}
		header := Header(dtype, dtype.Size*int64(words%8+1), []int64{int64(sites) + 1, 2}, fortran)
		if len(header)%64 != 0 || int(binary.LittleEndian.Uint16(header[8:]))+10 != len(header) {
			t.Fatalf("the header is %q", header)
		}
	})
}
