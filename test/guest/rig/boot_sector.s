# A boot sector. Through the BIOS it reads sector 1 and writes it to sector 2, then prints the text
# in it on the first serial port. On an error it resets the machine, which ends QEMU.
	.code16
	.set	origin, 0x7c00
	.set	buffer, 0x8000
start:	xor	%ax, %ax
	mov	%ax, %ds
	mov	$origin + packet - start, %si
	mov	$0x4200, %ax
	int	$0x13
	jc	fail
	incw	8(%si)
	mov	$0x4300, %ax
	int	$0x13
	jc	fail

	mov	$buffer, %si
	mov	$0x3f8, %dx
	cld
print:	lodsb
	test	%al, %al
	jz	halt
	out	%al, %dx
	jmp	print

fail:	mov	$0xcf9, %dx
	mov	$6, %al
	out	%al, %dx
halt:	hlt
	jmp	halt

	.balign	4
packet:	.word	16, 1, buffer, 0	# size, sectors, offset, segment
	.quad	1			# first sector

	.org	510
	.word	0xaa55
