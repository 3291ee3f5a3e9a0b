package fingerprint

import (
	"encoding/hex"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

type paid struct {
	Payee    string
	Total    int
	Discount *int
}

type paidLater struct {
	paid
	Currency string
}

func TestAMarkerOfDataFormat3TellsACopyFromOtherContent(t *testing.T) {
	const fingerprint = -7085785070128853499
	fields, err := hex.DecodeString("0000f8827374b49000000000f7eeae67b7c9c8eeb39a40fb")
	require.NoError(t, err)
	first := paid{Payee: "ann", Total: 100}
	past := Past{Names: []string{"Paid", "payment.made"}}
	for name, c := range map[string]struct {
		content *Content
		repeats bool
	}{
		"a copy":                      {ContentOf("Paid", first, past), true},
		"a copy under a new name":     {ContentOf("payment.made", first, past), true},
		"a copy with a further field": {ContentOf("Paid", paidLater{first, "EUR"}, past), true},
		"zero for null":               {ContentOf("Paid", paid{"ann", 100, new(0)}, past), false},
		"another total":               {ContentOf("Paid", paidLater{paid{"ann", 101, nil}, "EUR"}, past), false},
	} {
		assert.Equal(t, c.repeats, c.content.Repeats(fingerprint, fields), name)
	}
}

func TestAFieldMayChangeItsGoTypeWithoutAConflict(t *testing.T) {
	past := Past{Names: []string{"Paid"}}
	first := ContentOf("Paid", paid{Payee: "ann", Total: 100}, past)
	later := ContentOf("Paid", struct {
		Payee    *string
		Total    string
		Discount int
	}{Payee: new("ann"), Total: "100"}, past)
	assert.True(t, later.Repeats(first.Fingerprint, first.Fields))
	assert.True(t, first.Repeats(later.Fingerprint, later.Fields))
}
